"""Any process with TensorFlow: Keras's two flavours behind one interface, and all that we patch.

`_patches.py` lists every replaced function, and `_private_names.py` every private name in use.
"""

from sparktf._compat._checking import check_library
from sparktf._compat._flavour import Adapted, Batching, Examples, KerasFlavour
from sparktf._compat._keras import flavour_name, load_flavour, without_progress
from sparktf._compat._patches import Patch
from sparktf._compat._replacing import Stock, assign, bound_arguments, replace
from sparktf._compat._scopes import (
    is_distributed,
    is_on_servers,
    is_outside,
    is_reading_locally,
    outside_strategy,
    reading_locally,
)
from sparktf._compat._types import AnyTensor, Embedding, History, Layer, Logs, Model, Specs, Tensors

__all__ = [
    "Adapted",
    "AnyTensor",
    "Batching",
    "Embedding",
    "Examples",
    "History",
    "KerasFlavour",
    "Layer",
    "Logs",
    "Model",
    "Patch",
    "Specs",
    "Stock",
    "Tensors",
    "assign",
    "bound_arguments",
    "check_library",
    "flavour_name",
    "is_distributed",
    "is_on_servers",
    "is_outside",
    "is_reading_locally",
    "load_flavour",
    "outside_strategy",
    "reading_locally",
    "replace",
    "without_progress",
]
