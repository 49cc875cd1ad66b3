"""Driver: a model from its file or folder, on any storage."""

from __future__ import annotations

import importlib
import io
import json
import re
import tempfile
import zipfile
from collections.abc import Mapping
from typing import Any

from sparktf._models import _notes
from sparktf._platform import paths, storage
from sparktf._tracking._driver import downloaded_model, is_mlflow_uri
from sparktf.errors import SparkTFError
from sparktf.io._schema._feature_specs import from_json, note_on
from sparktf.scoring._serving._servable import member_of, zip_files

_KINDS = "a .keras file, an .h5 file, or the folder of a Keras, SavedModel or MLflow model"
# Where MLflow's flavours "keras" and "tensorflow" put a model.
_IN_MLFLOWS_FOLDER = ("data/model.keras", "data/model.h5", "data/model", "tf2model")
_UNSAFE = (
    "{} holds a Lambda layer, which is code that runs when the model is loaded. "
    "If you trust the file, pass safe_mode=False."
)


def load(
    url: storage.PathLike,
    custom_objects: Mapping[str, Any] | None,
    safe_mode: bool,
    compiled: bool = False,
) -> Any:
    """A Keras model, or the zip of a SavedModel."""
    options = custom_objects, safe_mode, compiled
    if is_mlflow_uri(url):
        with downloaded_model(str(url)) as path:
            return _load(storage.absolute(path), *options)
    return _load(paths.to_model(url), *options)


def _load(
    url: str, custom_objects: Mapping[str, Any] | None, safe_mode: bool, compiled: bool
) -> Any:
    files = storage.list_files(url)
    if not files:
        raise FileNotFoundError(f"There is no model at {url}. Give {_KINDS}.")
    for place in _IN_MLFLOWS_FOLDER if "MLmodel" in files else ():
        if any(f"{name}/".startswith(f"{place}/") for name in files):
            return _load(f"{url}/{place}", custom_objects, safe_mode, compiled)
    if {"saved_model.pb", "saved_model.pbtxt"} & set(files):
        own = ("saved_model.", "variables/", "assets/", _notes.IN_SAVED_MODEL)
        return zip_files(url, [name for name in files if name.startswith(own)])
    if {"config.json", "metadata.json"} <= set(files):  # a .keras file that is not zipped
        kept = ("config.json", "metadata.json", "model", "assets/")
        data = zip_files(url, [name for name in files if name.startswith(kept)])
    elif "" in files:
        data = storage.read_bytes(url)
    else:
        raise SparkTFError(f"{url} has no saved_model.pb and no Keras model. Give {_KINDS}.")
    try:
        suffix, version, config = _inspect(data)
    except Exception as error:  # h5py and zipfile have many ways to say so
        raise SparkTFError(f"{url} is damaged, or is not {_KINDS}: {error}") from None
    flavour = "keras" if version.startswith("3") else "tf_keras"
    # tf-keras has no safe mode for .h5 files.
    if safe_mode and suffix == "h5" and re.search(r'"(__lambda__|lambda)"', config):
        raise SparkTFError(_UNSAFE.format(url))
    try:
        keras = importlib.import_module(flavour)
    except ImportError:
        raise SparkTFError(f"{url} is from Keras {version}. Install sparktf[tf-keras].") from None
    with tempfile.NamedTemporaryFile(suffix=f".{suffix}") as copy:
        copy.write(data)
        copy.flush()
        try:
            model = keras.models.load_model(
                copy.name, dict(custom_objects or {}), compile=compiled, safe_mode=safe_mode
            )
        except Exception as error:
            if "safe_mode=False" in str(error):
                raise SparkTFError(_UNSAFE.format(url)) from None
            raise SparkTFError(
                f"Cannot load {url}: {str(error).splitlines()[-1][:300]}\n"
                "If it has layers of your own, pass them as custom_objects={name: class}."
            ) from error
    if suffix == "keras" and (note := member_of(data, _notes.IN_KERAS_FILE)) is not None:
        note_on(model, from_json(note))
    return model


def _inspect(data: bytes) -> tuple[str, str, str]:
    """The format, the version of Keras that wrote it, and an .h5 file's model config."""
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")
            return "keras", json.loads(archive.read("metadata.json"))["keras_version"], ""
    import h5py

    with h5py.File(io.BytesIO(data)) as file:
        if "model_config" not in file.attrs:
            raise ValueError("it holds weights only. Save the whole model, with model.save()")
        version, config = (file.attrs[name] for name in ("keras_version", "model_config"))
    text = [part.decode() if isinstance(part, bytes) else part for part in (version, config)]
    return "h5", text[0], json.dumps(json.loads(text[1]))
