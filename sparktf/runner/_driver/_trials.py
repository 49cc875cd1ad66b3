"""Driver: `runner.map`, the Spark jobs that run trials, and the results that are kept."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import json
import logging
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from pyspark import Accumulator, Broadcast
from pyspark.sql import SparkSession

from sparktf._models._pickling import pickle_digest
from sparktf._platform import dataframes, devices, manifests, quiet, storage
from sparktf._platform.backends import backend_of
from sparktf.errors import ClusterError, TrainingError
from sparktf.io._reading._rows import Rows
from sparktf.runner._driver import _console, _errors, _launch
from sparktf.runner._driver._pool import Answer, Launcher, Pool, Stopped, WorkFailed
from sparktf.runner._driver._preparation import Payload, Preparation, check_call, converted
from sparktf.runner._driver._report import Times
from sparktf.runner._protocol._coordinator import Service
from sparktf.runner._protocol._job import Job, Pruning, Work
from sparktf.runner._protocol._messages import Outcome, WorkItem
from sparktf.runner._protocol._stored_result import StoredResult, WithFiles, delivered, load_result
from sparktf.runner._task._environment import host_cores

VERSION = 2
_log = logging.getLogger("sparktf")


@dataclass(frozen=True)
class TrialJobs:
    preparation: Preparation
    at_once: int  # the trials that run at once
    slots: int  # of each
    times: Times
    checkpoint_dir: str | None

    @contextlib.contextmanager
    def pool(
        self, payload: Payload, trials: int, is_study: bool = False, pruning: Pruning | None = None
    ) -> Iterator[Pool]:
        spark, at_once = self.preparation.plan.spark, min(self.at_once, trials)
        job = self.preparation.job(payload, {}, False)
        if job.task_cpus is None:  # a job does not see the others on its host
            ranks = at_once * len(job.topology.tasks)
            job = replace(job, task_cpus=max(host_cores() // ranks, 1))
        job = replace(job, work=Work(pruning, self.checkpoint_dir is not None and not is_study))
        tag = f"sparktf-{uuid.uuid4().hex}"
        launcher = Launcher(functools.partial(self._launch, job, tag))
        if spark is not None:
            cancel = functools.partial(_cancel, spark, tag)
            launcher = Launcher(launcher.run, cancel, backend_of(spark).inheriting)
        text = f"running {trials} {'trial' if trials == 1 else 'trials'}, {at_once} at a time."
        with (
            _console.progress(text) as bar,
            Pool(job, launcher, at_once, trials, bar) as pool,
        ):
            yield pool

    def _launch(
        self, job: Job, tag: str, place: int, services: Mapping[type, Service]
    ) -> list[Outcome]:
        plan, tasks = self.preparation.plan, len(job.topology.roles)
        job = replace(job, key=job.key.derived(uuid.uuid4().hex))
        if plan.spark is None:
            gpus = plan.driver_gpus[place * self.slots :]
            outcomes = _launch.in_this_process(job, gpus, services=services)
        else:
            with backend_of(plan.spark).tagged(tag):
                partitions = plan.spark.range(0, tasks, 1, tasks)
                outcomes = _launch.in_spark(plan.spark, job, partitions, services=services)
        self.times.add(job.topology, outcomes, place * len(job.topology.tasks))
        return outcomes


def _cancel(spark: SparkSession, tag: str) -> None:
    with contextlib.suppress(Exception):  # the session has stopped
        backend_of(spark).cancel(tag)


def run_trial(
    pool: Pool, number: int, keywords: bytes | None, file: IO[bytes], answer: Answer | None = None
) -> Any:
    """Gives its result, which also stays in `file`."""
    try:
        pool.run(WorkItem(number, f"trial {number}", keywords), file, answer)
    except WorkFailed as failed:
        error = failed.error
        own = error if isinstance(error, TrainingError) else TrainingError(str(error))
        facts = own.rank, own.host, own.traceback, own.log_tail
        raise TrainingError(f"Trial {number}: {own}", *facts) from None
    return load_result(file, f"Trial {number}")


@devices.sparing_gpu_memory()
def _digest_of_rows(rows: Rows) -> str:
    quiet.import_tensorflow()
    from sparktf.io._reading._contents import digest_of_all_columns

    return digest_of_all_columns(rows)


class Digests:
    def __init__(self) -> None:
        self._tables: dict[int, tuple[Rows, str]] = {}

    def of(self, value: object) -> str:
        return pickle_digest(value, self._stand_in)

    def _stand_in(self, value: object) -> object:
        if isinstance(value, Rows):  # whose cache has another path each time
            if id(value) not in self._tables:
                self._tables[id(value)] = value, _digest_of_rows(value)
            return self._tables[id(value)][1]
        if isinstance(value, (Broadcast, Accumulator)):
            return type(value).__name__, value.value if isinstance(value, Broadcast) else None
        return None


class FinishedTrials:
    """A result is filed under a digest of all that it came from, so that none is ever stale."""

    def __init__(
        self, url: str, shared: Callable[[], object], trials: Sequence[Mapping[str, Any]]
    ) -> None:
        self._url, self._names = f"{url}/trials", _names(shared, trials)
        self._marker = f"{self._url}/sparktf-trials.json"
        try:  # before any trial has run
            if not storage.exists(self._marker):
                storage.write_bytes(self._marker, b'{"version": %d}' % VERSION)
        except OSError as error:
            raise ClusterError(f"Cannot write to checkpoint_dir {url}: {error}") from None

    def load(self) -> dict[int, Any]:
        stored = {name[:-5] for name in storage.list_folder(self._url) if name.endswith(".json")}
        results = {}
        for number, name in enumerate(self._names):
            if name in stored:
                try:
                    path = f"{self._url}/{name}.json"
                    with manifests.opened(storage.read_bytes(path), VERSION, path, "") as facts:
                        read, digest = dict(facts["read"]), facts["sha256"]
                    if changed := [p for p, crc in read.items() if _checksum(p) != crc]:
                        _log.info("Trial %d runs again: %s may have changed.", number, changed[0])
                        continue
                    found = StoredResult(f"{self._url}/{name}", digest).load()
                    results[number] = found.value if isinstance(found, WithFiles) else found
                except Exception as error:
                    _log.warning(
                        "Trial %d runs again, since its result does not load: %r", number, error
                    )
        if results:
            _log.info(
                "%d of %d trials had finished, in %s.", len(results), len(self._names), self._url
            )
        elif len(stored) > 1 and storage.read_bytes(self._marker) == b'{"version": 1}':
            _log.warning(
                "All trials run again: the results of format 1 in %s do not say which code they "
                "came from. They are left as they are.",
                self._url,
            )
        elif len(stored) > 1 and stored.isdisjoint(self._names):
            _log.warning(
                "The results in %s are of other code, data or trials, so all trials run.",
                self._url,
            )
        return results

    def save(self, number: int, path: str, read: Mapping[str, int]) -> None:
        """`read` has the checksums of the files that the trial has opened."""
        url = f"{self._url}/{self._names[number]}"
        try:
            facts = {
                "version": VERSION,
                "sha256": StoredResult.at(Path(path), url).digest,
                "read": read,
            }
            storage.write_bytes(f"{url}.json", json.dumps(facts).encode())
        except OSError as error:
            _log.warning("The result of trial %d cannot be kept in %s: %s", number, url, error)


def _names(shared: Callable[[], object], trials: Sequence[Mapping[str, Any]]) -> list[str]:
    """Trials that cannot be compared get names that no others have."""
    try:
        digests = Digests()
        common = digests.of(shared())
        found = [digests.of((common, sorted(trial.items())))[:32] for trial in trials]
    except Exception as error:
        _log.warning("All trials run, since they cannot be compared with earlier ones: %r", error)
        found = [uuid.uuid4().hex] * len(trials)
    counts: collections.defaultdict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return [f"{digest}-{next(counts[digest])}" for digest in found]


def _checksum(path: str) -> int | None:
    return storage.checksum(path) if storage.exists(path) else None


def run_all(
    jobs: TrialJobs,
    fn: Callable[..., Any],
    given: Iterable[Mapping[str, Any]],
    data: Mapping[str, Any],
) -> list[Any]:
    trials = _checked(fn, given, data)
    if not trials:
        return []
    data = converted(data, jobs.preparation.cleanup)
    parts = {f"trial {number}": trial for number, trial in enumerate(trials)}
    payload = Payload({"train": (fn, data), **parts})
    keywords = [payload.parts.pop(name) for name in parts]  # each goes with its work item
    finished, results = None, {}
    if jobs.checkpoint_dir is not None:
        finished = FinishedTrials(
            jobs.checkpoint_dir, lambda: (fn, data, jobs.preparation.surroundings()), trials
        )
        results = finished.load()
    if waiting := [number for number in range(len(trials)) if number not in results]:
        # The pool closes first, which ends the threads' waits.
        with ThreadPoolExecutor(jobs.at_once) as threads, jobs.pool(payload, len(waiting)) as pool:
            futures = {n: threads.submit(_run_one, pool, n, keywords[n], finished) for n in waiting}
            try:
                results |= {number: future.result() for number, future in futures.items()}
            except Stopped as stopped:
                raise stopped.args[0] from None
    return [results[number] for number in range(len(trials))]


def _checked(
    fn: Callable[..., Any], given: Iterable[Mapping[str, Any]], data: Mapping[str, Any]
) -> list[dict[str, Any]]:
    if isinstance(given, (Mapping, str)) or not isinstance(given, Iterable):
        raise TypeError(f"trials must be a list of dicts, not {type(given).__name__}.")
    trials = list(given)
    for number, trial in enumerate(trials):
        if not isinstance(trial, Mapping) or not all(isinstance(name, str) for name in trial):
            raise TypeError(f"Trial {number} must be a dict of keywords, not {trial!r:.100}.")
        if both := sorted(trial.keys() & data.keys()):
            raise TypeError(f"Trial {number} has {both[0]!r}, which is a keyword of map() too.")
        if any(map(dataframes.is_dataframe, trial.values())):
            raise TypeError(
                f"Trial {number} holds a DataFrame. Pass that to map() as a keyword, or put "
                "sparktf.make_spark_converter(df) in the trial."
            )
        check_call("map", fn, **trial, **data)
    return [dict(trial) for trial in trials]


def _run_one(pool: Pool, number: int, keywords: bytes, finished: FinishedTrials | None) -> Any:
    with tempfile.NamedTemporaryFile(prefix="sparktf-trial-") as file:
        try:
            result = run_trial(pool, number, keywords, file)
        except TrainingError as error:
            _log.warning("%s", _errors.summary(error))
            return error.with_traceback(None)
        if finished is not None:
            finished.save(number, file.name, result.read if isinstance(result, WithFiles) else {})
        return delivered(result)
