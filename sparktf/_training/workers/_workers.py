"""Child process: this worker among the others, and their exchanges between steps."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager import context

from sparktf._checkpoints._model_spec import by_position, differences
from sparktf._comm._communicator import Communicator
from sparktf._compat._checking import check_library
from sparktf._compat._patches import Feature
from sparktf._timing import Work, stopwatch
from sparktf.errors import SparkTFError

SAME_MODEL_REMEDY = (
    "Build the same model on every worker: only printing and summaries may depend on the rank.\n"
    "Inside a runner, dataset() gives one worker's share of the rows. To compute a mean or a "
    "vocabulary from all rows on every worker, call dataset(..., shard=(0, 1))."
)
_Json = TypeVar("_Json")


@dataclass(eq=False)
class Workers:
    """Each is one process with one device. A `purpose` says in errors what an exchange was for."""

    communicator: Communicator = field(default_factory=Communicator)
    uses_nccl: bool = False  # for the large sums of a step
    #: What all workers do before each exchange between steps.
    before_each: Callable[[Workers], None] = lambda workers: None

    @property
    def count(self) -> int:
        return self.communicator.size

    @property
    def index(self) -> int:
        return self.communicator.rank

    @property
    def device(self) -> str:
        """Asking starts TensorFlow's runtime."""
        own = f"/task:{self.index if self.uses_nccl else 0}/"
        found = [*tf.config.list_logical_devices("GPU"), *tf.config.list_logical_devices("CPU")]
        return next(d.name for d in found if own in d.name or "/task:" not in d.name)

    def _call(self, method: Callable[..., Any], *arguments: object) -> Any:
        with stopwatch.during(Work.EXCHANGE):
            self.before_each(self)
            return method(*arguments)

    def all_reduce(self, values: NDArray[Any], purpose: str) -> NDArray[Any]:
        return self._call(self.communicator.all_reduce, values, purpose)

    def all_reduce_each(self, vectors: Sequence[NDArray[Any]], purpose: str) -> list[NDArray[Any]]:
        return self._call(self.communicator.exchange, vectors, [], purpose)

    def all_gather(self, values: NDArray[Any], purpose: str) -> NDArray[Any]:
        return self._call(self.communicator.all_gather, values, purpose)

    def each(self, number: int, purpose: str) -> list[int]:
        """Every worker's number, by rank."""
        return self.all_gather(np.array(number, np.int64), purpose).tolist()

    def gather_bytes(self, data: bytes, purpose: str) -> list[bytes]:
        return self._call(self.communicator.all_gather_bytes, data, purpose)

    def broadcast(self, data: bytes, purpose: str) -> bytes:
        """Rank 0's."""
        return self._call(self.communicator.broadcast, data, purpose)

    def gather(self, tensors: Sequence[tf.Tensor], purpose: str) -> list[list[bytes]]:
        """Every worker's tensors, by rank, for `tf.io.parse_tensor`. Shapes may differ."""
        parts = [tf.io.serialize_tensor(tensor).numpy() for tensor in tensors]
        data = tf.io.serialize_tensor(tf.constant(parts, tf.string)).numpy()
        found = self.gather_bytes(data, purpose)
        return [list(tf.io.parse_tensor(one, tf.string).numpy()) for one in found]


_all = Workers()


def all_workers() -> Workers:
    """Under parameter servers, the chief is alone among them."""
    return _all


def from_each(workers: Workers, value: _Json, purpose: str) -> list[_Json]:
    """Every worker's value, by rank, as it comes back from JSON."""
    return list(map(json.loads, workers.gather_bytes(json.dumps(value).encode(), purpose)))


def require_same(workers: Workers, facts: Sequence[tuple[str, str]]) -> None:
    """Each fact is what it is about, which may be worded differently by rank, and its value.

    All callers share one purpose, so workers that come here from different places still meet.
    """
    own = zlib.crc32(json.dumps([value for _, value in facts]).encode())
    sums = workers.each(own, "a comparison of the models")
    if len(set(sums)) == 1:
        return
    rank = next(rank for rank, found in enumerate(sums) if found != sums[0])
    everyone = from_each(workers, facts, "a comparison of the models")
    what, first, second, other = differences(*map(by_position, (everyone[0], everyone[rank])))[0]
    raise differ(what, first, f"{other} is {second}" if other != what else second, rank)


def differ(what: str, first: object, second: object, rank: int) -> SparkTFError:
    return SparkTFError(
        f"The workers' steps differ: {what} is {first} on rank 0, and {second} on rank {rank}.\n"
        + SAME_MODEL_REMEDY
    )


def start_collectives() -> None:
    """From TF_CONFIG. They have no heartbeat, so a rank may pause for as long as the run allows."""
    check_library("tensorflow", Feature.NCCL)
    resolver, eager = tf.distribute.cluster_resolver.TFConfigClusterResolver(), context.context()
    eager.configure_collective_ops(
        collective_leader="/job:worker/replica:0/task:0",
        device_filters=[f"/job:worker/task:{resolver.task_id}"],
    )
    server = tf.train.ServerDef(
        cluster=resolver.cluster_spec().as_cluster_def(),
        default_session_config=eager.config,
        job_name="worker",
        task_index=resolver.task_id,
        protocol="grpc",
    )
    eager.enable_collective_ops(server)
    eager.ensure_initialized()
