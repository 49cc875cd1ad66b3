"""Child process: the fresh Python in which TensorFlow runs. A task starts it with `main`."""

from sparktf.runner._child._between import MemoryWatch, forget_models, note_float_types, set_seeds
from sparktf.runner._child._main import import_for_training, main
from sparktf.runner._child._tracebacks import describe

__all__ = [
    "MemoryWatch",
    "describe",
    "forget_models",
    "import_for_training",
    "main",
    "note_float_types",
    "set_seeds",
]
