"""Any process: how each kind of Keras object is taken apart and put together again.

Keras's own layers go by their config and weights. A model's graph is replayed call by call. The
user's classes go attribute by attribute, so their constructors need not run again.
"""

from __future__ import annotations

import copyreg
import functools
import importlib
import re
from collections.abc import Mapping
from typing import Any

from sparktf._compat._checking import check_library
from sparktf._compat._flavour import flavour_name
from sparktf._models import _keras_configs, _keras_graphs, _notes, _pickling
from sparktf._models._tensorflow_objects import value_of

Reduced = tuple[Any, ...]
# Base-class attributes that appear only after construction, and are made again when needed.
_TRANSIENT = frozenset(
    [
        "build",
        "call",
        "quantize",
        "update_state",
        "result",
        "history",
        "optimizer",
        "loss",
        "_compile_config",
        "_tracker",
        "_compile_loss",
        "_compile_metrics",
        "_loss_tracker",
        "_compiled_trainable_state",
        "_eval_epoch_iterator",
        "stop_training",
        "stop_evaluating",
        "stop_predicting",
        "steps_per_execution",
        "_run_eagerly",
        "_jit_compile",
        "_initial_epoch",
        "_call_result",
        "_obj_reference_counts_dict",
        "_steps_per_execution",
        "_is_compiled",
        "_keras_api_names",
        "_self_tracked_trackables",
        "_serialized_attributes",
        "_auto_get_config",
        "_auto_config",
        "_eval_data_handler",
        "_adapt_function",
        "_name_scope",
        "_path",
        "_parent_path",
    ]
)
_OF_TRACKING = re.compile("_self_(setattr|unconditional|update_uid|name_based|saveable|tracked)")
# Base-class attributes that building, calling or the user's constructor sets.
_CARRIED = (
    "_build_shapes_dict",
    "_build_input_shape",
    "_called",
    "_auto_config",
    "_auto_get_config",
    "_saved_model_inputs_spec",
    "_saved_model_arg_spec",
    "_supports_masking",
    "_activity_regularizer",
    "activity_regularizer",
    "_input_spec",
    "_convert_input_args",
    "_allow_non_tensor_positional_args",
    "_callable_losses",
)


def reduce(value: Any) -> Reduced | None:
    flavour = flavour_name(value)
    if flavour is None:
        return None
    keras, kind = importlib.import_module(flavour), type(value)
    check_library(flavour)
    is_own = _keras_configs.is_own(kind)
    if isinstance(value, keras.callbacks.History):
        epochs = list(getattr(value, "epoch", ()))  # tf-keras's predict leaves one without
        arguments = (kind, dict(value.history), epochs, value.params)
        if value.model is None or not _pickling.carries_models.get():
            return _history, arguments
        return _history, arguments, [value.model], None, None, _set_model
    if isinstance(value, keras.metrics.Metric) and is_own:
        return _keras_configs.reduce(keras, value)
    if hasattr(value, "apply_gradients"):
        return _keras_configs.reduce(keras, value)
    if isinstance(value, (keras.layers.Layer, keras.metrics.Metric)):
        return _reduce_layer(keras, value)
    if isinstance(value, (list, dict, set)):  # Keras's tracked containers
        plain = next(base for base in (list, dict, set) if isinstance(value, base))
        return plain, (plain(value),)
    if kind.__name__ == "SeedGenerator":
        return kind, (value._initial_seed,)
    if isinstance(value, keras.losses.Loss):
        return copyreg.__newobj__, (kind,), vars(value)  # type: ignore[attr-defined]
    return None


def _history(kind: type, history: dict[str, Any], epochs: list[int], params: Any) -> Any:
    result = kind()
    result.history, result.epoch, result.params = history, epochs, params
    return result


def _set_model(history: Any, state: list[Any]) -> None:
    """Apart from `_history`, since the model refers to its History too."""
    history.set_model(state[0])


def _reduce_layer(keras: Any, layer: Any) -> Reduced:
    kind: Any = type(layer)
    flavour = keras.__name__
    is_own = _keras_configs.is_own(kind)
    is_graph = isinstance(layer, keras.Sequential) or bool(getattr(layer, "_nodes_by_depth", None))
    state: dict[str, Any] = {}
    if isinstance(layer, keras.Model):
        state = {"history": vars(layer).get("history"), "compiled": _compiled(layer)}
        state["note"] = _notes.note_of(layer)
    if is_graph:
        state["attributes"] = (
            {}
            if is_own
            else _attributes(layer, _blank_graph(flavour, isinstance(layer, keras.Sequential)))
        )
        make, parts = _keras_graphs.describe(keras, layer)
        return make, (flavour, kind, layer.name, layer.trainable, *parts), state, None, None, _fill
    if is_own and isinstance(layer, keras.layers.Lambda):
        config = {
            k: getattr(layer, k, None) or getattr(layer, f"_{k}", None)
            for k in ("function", "output_shape", "mask", "arguments")
        }
        if flavour == "tf_keras":
            config["output_shape"] = layer._output_shape
        config.update(name=layer.name, dtype=layer.dtype_policy.name)
        return functools.partial(kind, **config), ()
    if is_own:
        return _keras_configs.reduce_layer(keras, layer)
    base = next(
        b for b in (keras.Model, keras.metrics.Metric, keras.layers.Layer) if isinstance(layer, b)
    )
    state["attributes"] = _attributes(layer, _blank(flavour, base.__name__))
    state["carried"] = {name: vars(layer)[name] for name in _CARRIED if name in vars(layer)}
    own = (
        "_trainable_variables",
        "_non_trainable_variables",
        "_variables",
        "_trainable_weights",
        "_non_trainable_weights",
    )
    state["variables"] = {name: list(vars(layer)[name]) for name in own if name in vars(layer)}
    state["built"] = getattr(layer, "built", None)
    options = {"name": layer.name, "dtype": layer.dtype}
    if base is not keras.metrics.Metric:
        options.update(dtype=layer.dtype_policy.name, trainable=layer.trainable)
    return _bare, (kind, base, options), state, None, None, _fill


@functools.cache
def _blank(flavour: str, base: str) -> frozenset[str]:
    keras = importlib.import_module(flavour)
    parent = getattr(
        keras.metrics if base == "Metric" else keras if base == "Model" else keras.layers, base
    )
    methods = {"update_state": lambda self: None, "result": lambda self: None}
    return frozenset(
        vars(type("Blank", (parent,), methods if base == "Metric" else {})(name="blank"))
    )


@functools.cache
def _blank_graph(flavour: str, sequential: bool) -> frozenset[str]:
    keras = importlib.import_module(flavour)
    given, layer = keras.Input([1], name="blank"), keras.layers.Identity(name="same")
    model = (
        keras.Sequential([given, layer], name="m")
        if sequential
        else keras.Model(given, layer(given), name="m")
    )
    return frozenset(vars(model))


def _attributes(layer: Any, inherited: frozenset[str]) -> dict[str, Any]:
    """What the user's class added. A traced method is an attribute too, and is traced again."""
    return {
        name: value
        for name, value in vars(layer).items()
        if name not in inherited
        and name not in _TRANSIENT
        and name not in (*_CARRIED, *_notes.ATTRIBUTES)
        and not _OF_TRACKING.match(name)
        and not (hasattr(value, "python_function") and hasattr(type(layer), name))
    }


def _bare(kind: Any, base: Any, options: Mapping[str, Any]) -> Any:
    layer = base.__new__(kind)
    base.__init__(layer, **options)
    return layer


def _fill(layer: Any, state: Mapping[str, Any]) -> None:
    tracker = vars(layer).get("_tracker")  # Keras 3's
    for name, variables in state.get("variables", {}).items():
        for variable in variables:
            if tracker is not None:
                tracker.add_to_store(name[1:], variable)
            else:
                vars(layer)[name].append(variable)
    if tracker is not None:
        tracker.unlock()
    for name, value in state.get("attributes", {}).items():
        setattr(layer, name, value)
    if "carried" in state:
        vars(layer).pop("_auto_config", None)  # it would describe the base class's arguments
    vars(layer).update(state.get("carried", {}))
    if state.get("note"):
        _notes.set_note(layer, state["note"])
    if state.get("built"):
        layer.built = True
    if state.get("compiled"):
        _compile(layer, *state["compiled"])
    if state.get("history") is not None:
        layer.history = state["history"]
        layer.history.set_model(layer)


def _optimizer_variables(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def _compiled(model: Any) -> tuple[dict[str, Any], list[Any]] | None:
    config = getattr(getattr(model, "_compile_config", None), "config", None)
    if config is None or model.optimizer is None:
        return None
    arguments = {**config, "optimizer": model.optimizer}
    return arguments, list(map(value_of, _optimizer_variables(model.optimizer)))


def _compile(model: Any, arguments: dict[str, Any], values: list[Any]) -> None:
    # The user's own compile() may take other arguments; what it set came with the attributes.
    base: Any = next(
        kind
        for kind in type(model).__mro__
        if kind.__name__ == "Model" and _keras_configs.is_own(kind)
    )
    base.compile(model, **arguments)
    optimizer = model.optimizer
    if len(values) > len(_optimizer_variables(optimizer)) and hasattr(optimizer, "build"):
        optimizer.build(model.trainable_variables)
    variables = _optimizer_variables(optimizer)
    if [tuple(v.shape) for v in variables] == [value.shape for value in values]:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
