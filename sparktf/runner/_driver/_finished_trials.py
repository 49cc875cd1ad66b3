"""Driver: the results of `map` in a `checkpoint_dir`, as docs/formats.md describes them."""

from __future__ import annotations

import collections
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sparktf._platform import storage
from sparktf.errors import ClusterError
from sparktf.runner._driver._digests import Digests
from sparktf.runner._protocol import StoredResult

VERSION = 1
_log = logging.getLogger("sparktf")


class FinishedTrials:
    """A result is filed under a digest of all that it came from, so that none is ever stale."""

    def __init__(self, url: str, shared: object, trials: Sequence[Mapping[str, Any]]) -> None:
        self._url, digests = f"{url}/trials", Digests()
        common = digests.of(shared)
        seen: collections.Counter[str] = collections.Counter()
        self._names = []
        for trial in trials:
            digest = digests.of((common, sorted(trial.items())))[:32]
            self._names.append(f"{digest}-{seen[digest]}")
            seen[digest] += 1
        try:  # before any trial has run
            storage.write_bytes(f"{self._url}/sparktf-trials.json", b'{"version": %d}' % VERSION)
        except OSError as error:
            raise ClusterError(f"Cannot write to checkpoint_dir {url}: {error}") from None

    def load(self) -> dict[int, Any]:
        stored = {name[:-5] for name in storage.list_folder(self._url) if name.endswith(".json")}
        results = {}
        for number, name in enumerate(self._names):
            if name in stored:
                try:
                    facts = json.loads(storage.read_bytes(f"{self._url}/{name}.json"))
                    if facts["version"] > VERSION:
                        raise ValueError(f"it has the newer format version {facts['version']}")
                    results[number] = StoredResult(f"{self._url}/{name}", facts["sha256"]).load()
                except Exception as error:
                    _log.warning(
                        "Trial %d runs again, since its result does not load: %r", number, error
                    )
        if results:
            _log.info(
                "%d of %d trials had finished, in %s.", len(results), len(self._names), self._url
            )
        elif len(stored) > 1:
            _log.warning(
                "The results in %s are of other code, data or trials, so all trials run.",
                self._url,
            )
        return results

    def save(self, number: int, path: str) -> None:
        url = f"{self._url}/{self._names[number]}"
        try:
            facts = {"version": VERSION, "sha256": StoredResult.at(Path(path), url).digest}
            storage.write_bytes(f"{url}.json", json.dumps(facts).encode())
        except OSError as error:
            _log.warning("The result of trial %d cannot be kept in %s: %s", number, url, error)
