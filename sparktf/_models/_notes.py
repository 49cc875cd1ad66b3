"""Any process: a model's note of the features that it was trained on, which its files keep."""

from __future__ import annotations

import types
from pathlib import Path
from typing import Any

FILE_NAME = "sparktf-features.json"
IN_KERAS_FILE, IN_SAVED_MODEL = f"assets/{FILE_NAME}", f"assets.extra/{FILE_NAME}"
ATTRIBUTES = ("sparktf_features", "save_assets")


def note_of(model: Any) -> str | None:
    return getattr(model, "__dict__", {}).get("sparktf_features")


def set_note(model: Any, text: str) -> None:
    """Keras calls `save_assets` as it writes a .keras file, and ignores that file as it loads."""
    vars(model).update(sparktf_features=text, save_assets=types.MethodType(_save_assets, model))


def _save_assets(model: Any, folder: str) -> None:
    if (own := getattr(type(model), "save_assets", None)) is not None:
        own(model, folder)
    Path(folder, FILE_NAME).write_text(model.sparktf_features)


def write_beside_saved_model(folder: str, text: str) -> None:
    (path := Path(folder, IN_SAVED_MODEL)).parent.mkdir(exist_ok=True)
    path.write_text(text)
