import keras
import numpy as np
import pandas as pd
import pytest

import sparktf
from examples.mnist import read_idx


@pytest.mark.slow
def test_mnist_sorted_by_label_trains_as_well_as_shuffled(data, tmp_path):
    pixels, digits = read_idx(data / "mnist", "train")
    rows = pd.DataFrame({"pixels": list(pixels), "digit": digits})

    def accuracy(name, ordered):
        (tmp_path / name).mkdir()
        for at in range(10):
            ordered[at * 6000 : (at + 1) * 6000].to_parquet(tmp_path / name / str(at), index=False)
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input([784]), keras.layers.Dense(100, "relu"), keras.layers.Dense(10, "softmax")]
        )
        rate = keras.optimizers.schedules.CosineDecay(0.005, 3 * 235)
        model.compile(
            keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
        )
        batches = sparktf.make_spark_converter(tmp_path / name).dataset(
            256, features="pixels", label="digit", shuffle=True
        )
        model.fit(batches, epochs=3, verbose=0)
        return model.evaluate(*read_idx(data / "mnist", "t10k"), verbose=0)[1]

    mixed = accuracy("mixed", rows.sample(frac=1, random_state=0))
    assert mixed > 0.96 and np.abs(accuracy("sorted", rows.sort_values("digit")) - mixed) <= 0.005
