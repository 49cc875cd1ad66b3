import json
from pathlib import Path

import numpy as np
import pytest

from tests.io.reading import orders

# Written by release 0.1.0. A checkpoint within an epoch holds only a count of batches.
RELEASED = Path(__file__).parents[2] / "formats" / "row_orders.json"


@pytest.mark.parametrize("local_copy", ["1", pytest.param("0", marks=pytest.mark.slow)])
def test_whole_rows_come_in_the_released_order(tmp_path, monkeypatch, local_copy):
    monkeypatch.setenv("SPARKTF_LOCAL_COPY", local_copy)
    rows, found = orders.frame(), {}
    for name, batches in orders.epochs(tmp_path):
        found[name] = orders.digest(batches)
        for batch in batches[-2:]:
            for column, values in batch.items():
                want = rows[column][batch["id"].numpy()]
                if column == "text":
                    assert [text.decode() for text in values.numpy()] == list(want)
                else:
                    np.testing.assert_array_equal(np.hstack(values.numpy()), np.hstack(list(want)))
    assert found == json.loads(RELEASED.read_text())
