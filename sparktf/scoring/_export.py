"""Driver: `export`, `save_model` and `load_model`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame

from sparktf import _context
from sparktf._platform import dataframes, paths, quiet, storage
from sparktf.errors import SparkTFError
from sparktf.io._schema._features import Features, Selection, features_of


def export(
    model_or_stage: Any,
    url: storage.PathLike,
    inputs: Features | Selection = None,
    *,
    like: DataFrame | None = None,
) -> None:
    """Write a SavedModel for TensorFlow Serving, which gives `score`'s values without sparktf.

    Its signature `serving_default` takes one tensor for each column. The signature `examples`
    takes serialized `tf.train.Example`s, in which a missing feature is a null.

    Args:
        model_or_stage: A Keras model, the path or URL of one, or a fitted `KerasModel`.
        url: A folder that is new or empty. The model appears there whole or not at all.
        inputs: The `Features` of training, or columns as `score` takes them. A stage has its own.
        like: A DataFrame with those columns. It gives their types to `preprocess` or to a
            subclassed model, which otherwise have those of training.
    """
    features, target = features_of(inputs), _new_url("export", url)
    if like is not None:
        dataframes.require_dataframe("like", like)
    quiet.import_tensorflow()
    from sparktf.scoring._driver import _input_specs, _preparing, _signatures, _tracing

    model = model_or_stage
    if isinstance(model, (str, os.PathLike)):
        model = _tracing.opened(model)
    binding = _preparing.prepare(like, model, features)
    is_guessed = any(one.guessed for one in binding.model.inputs)
    if is_guessed and (specs := _input_specs.with_integer_ids(binding.model)) is not None:
        binding = replace(binding, model=_tracing.to_servable(model, lambda _: [specs]))
    column = binding.shaping.columns
    if inputs is None and isinstance(column, str) and len(binding.first.names) == 1:
        binding = binding.with_features(replace(binding.features, columns=column))  # as in training
    names, feeds = _preparing.feeds_without_table(binding, features.columns, ignore_case=True)
    with tempfile.TemporaryDirectory(dir=storage.local_folder()) as folder:
        _signatures.write_signatures(binding, names, feeds, folder)
        storage.publish_folder(folder, target, last="saved_model.pb")


def save_model(model: Any, url: storage.PathLike, *, overwrite: bool = False) -> None:
    """Write a model in Keras's own format, to any storage. The file appears whole or not at all.

    Args:
        url: The file. It is a .keras file, unless its name ends in .h5.
        overwrite: Replace a file that is there.
    """
    if not (hasattr(model, "trainable_weights") and hasattr(model, "save")):
        raise TypeError(f"model must be a Keras model, not {type(model).__name__}.")
    target = _new_url("save_model", url, overwrite)
    with tempfile.TemporaryDirectory(dir=storage.local_folder()) as folder:
        model.save(path := f"{folder}/model.{'h5' if target.endswith('.h5') else 'keras'}")
        storage.copy(path, target)


def load_model(
    url: storage.PathLike,
    *,
    custom_objects: Mapping[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> Any:
    """Read a Keras model from any storage, with the flavour of Keras that wrote it.

    The other arguments are those of Keras's `load_model`.
    """
    quiet.import_tensorflow()
    from sparktf.scoring._driver._model_files import load

    if isinstance(model := load(url, custom_objects, safe_mode, compile), bytes):
        raise SparkTFError(
            f"{url} is a SavedModel, which is no Keras model. Pass its URL to sparktf.score, or "
            "open it with tf.saved_model.load."
        )
    return model


def _new_url(call: str, url: storage.PathLike, may_replace_file: bool = False) -> str:
    if _context.context().world_size > 1:
        raise SparkTFError(
            f"Every worker would write with {call}. Return the model, and call it on the driver."
        )
    target = paths.to_url(url)
    storage.require_writable(target)
    files = storage.list_files(target)
    if files and not (may_replace_file and "" in files):
        remedy = " Or pass overwrite=True." if call == "save_model" and "" in files else ""
        raise FileExistsError(f"{target} exists, and is not replaced. Pass a new URL.{remedy}")
    return target
