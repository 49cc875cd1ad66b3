"""Child process: the fresh Python in which TensorFlow runs. A task starts it with `main`."""

from sparktf.runner._child._main import main

__all__ = ["main"]
