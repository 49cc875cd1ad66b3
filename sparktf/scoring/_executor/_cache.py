"""Executor: TensorFlow's set-up in Spark's reused Python worker, and the models loaded there."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from pyspark import TaskContext

from sparktf._platform import storage
from sparktf.errors import ClusterError

MAX_MODELS = 4
MAX_BYTES = 2 << 30
_models: OrderedDict[tuple[str, str, str], tuple[Any, int]] = OrderedDict()


def gpu_position(address: str, visible: Sequence[str]) -> int:
    """TensorFlow's number for the GPU at one of Spark's addresses."""
    if address.isdigit() and (not visible or int(address) < len(visible)):
        return int(address)
    if address not in visible:
        raise ClusterError(
            f"Spark gave this task GPU {address}, and its Python worker sees {list(visible)}.\n"
            "List all of the executor's GPUs in spark.executorEnv.CUDA_VISIBLE_DEVICES."
        )
    return visible.index(address)


def _task_gpu() -> str | None:
    task = TaskContext.get()
    gpus = task.resources().get("gpu") if task else None
    return gpus.addresses[0] if gpus and gpus.addresses else None


@functools.cache
def _start() -> list[str]:
    """Start TensorFlow, and return the names of the GPUs that it sees, where they have names."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    import tensorflow as tf

    task, gpu, inherited = TaskContext.get(), _task_gpu(), os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = inherited or ("" if gpu is None or gpu.isdigit() else gpu)
    with contextlib.suppress(RuntimeError):  # other code has started it, and chosen already
        if task is not None and "TF_NUM_INTRAOP_THREADS" not in os.environ:
            tf.config.threading.set_intra_op_parallelism_threads(int(max(task.cpus(), 1)))
            tf.config.threading.set_inter_op_parallelism_threads(1)
        if visible and not inherited:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
        if gpu is None:
            tf.config.set_visible_devices([], "GPU")
        # The next task in this process may be given another GPU, so all stay visible.
        for device in tf.config.get_visible_devices("GPU"):
            tf.config.experimental.set_memory_growth(device, True)
    if visible and not inherited:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return [name.strip() for name in visible.split(",") if name.strip()]


def device() -> str:
    visible, gpu = _start(), _task_gpu()
    return "CPU:0" if gpu is None else f"GPU:{gpu_position(gpu, visible)}"


def endpoint(digest: str, name: str, archive: Callable[[], bytes]) -> Any:
    """The loaded model. The ones used least recently make room for it."""
    key = (digest, name, device())
    if key not in _models:
        from sparktf.scoring._serving import Endpoint

        data = archive()
        while _models and (
            len(_models) >= MAX_MODELS
            or sum(n for _, n in _models.values()) + len(data) > MAX_BYTES
        ):
            _models.popitem(last=False)
        _models[key] = Endpoint(data, name, storage.local_folder()), len(data)
    _models.move_to_end(key)
    return _models[key][0]
