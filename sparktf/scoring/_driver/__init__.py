"""Driver: turning a Keras model or a file into a SavedModel."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from sparktf.scoring._driver._export import to_servable
    from sparktf.scoring._driver._files import FileRows
    from sparktf.scoring._driver._frames import (
        preprocessed_servables,
        sample_of,
        schema_of,
        servable_for,
    )
else:  # only some of them may import TensorFlow
    __getattr__, __dir__, _ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "_export": ["to_servable"],
            "_files": ["FileRows"],
            "_frames": ["preprocessed_servables", "sample_of", "schema_of", "servable_for"],
        },
    )

__all__ = [
    "FileRows",
    "preprocessed_servables",
    "sample_of",
    "schema_of",
    "servable_for",
    "to_servable",
]
