"""Driver and executors: TensorFlow's threads and GPUs, in processes that it does not own."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Iterator, Sequence

from pyspark import TaskContext

from sparktf._platform import garbage, quiet
from sparktf.errors import ClusterError

_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"


@contextlib.contextmanager
def sparing_gpu_memory() -> Iterator[None]:
    """If TensorFlow starts within this, it takes a card's memory as needed, and not all at once."""
    is_ours = _GROWTH not in os.environ
    os.environ.setdefault(_GROWTH, "true")
    try:
        yield
    finally:
        if is_ours:  # or workers on this host would inherit it
            os.environ.pop(_GROWTH, None)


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
def start_in_task() -> list[str]:
    """Start TensorFlow, and return the names of the GPUs that it sees, where they have names."""
    # On a task with a GPU, what TensorFlow says about CUDA matters.
    with quiet.starting_tensorflow() if _task_gpu() is None else contextlib.nullcontext():
        return _start()


def _start() -> list[str]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    with garbage.collection_paused():  # it takes a third of this import's time, and finds nothing
        import tensorflow as tf
    gc.freeze()  # Spark collects garbage after each task, and would go over all of that import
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


def of_task() -> str:
    visible, gpu = start_in_task(), _task_gpu()
    return "CPU:0" if gpu is None else f"GPU:{gpu_position(gpu, visible)}"
