"""Any process: how each kind of Keras object is taken apart and put together again.

Keras's own layers go by their config and weights. A model's graph is replayed call by call. The
user's classes go attribute by attribute, so their constructors need not run again.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import importlib
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Reduced = tuple[Any, ...]
_OWN = ("keras.", "tf_keras.")
# Base-class attributes that appear only after construction, and are made again when needed.
_TRANSIENT = frozenset(
    ["build", "call", "quantize", "update_state", "result", "history", "optimizer", "loss", "_compile_config", "_tracker", "_compile_loss", "_compile_metrics", "_loss_tracker", "_compiled_trainable_state", "_eval_epoch_iterator", "stop_training", "stop_evaluating", "stop_predicting", "steps_per_execution", "_run_eagerly", "_jit_compile", "_initial_epoch", "_call_result", "_obj_reference_counts_dict", "_steps_per_execution", "_is_compiled", "_keras_api_names", "_self_tracked_trackables", "_serialized_attributes", "_auto_get_config", "_auto_config", "_eval_data_handler", "_adapt_function", "_name_scope", "_path", "_parent_path"]
)
_CARRIED = ("_build_shapes_dict", "_build_input_shape", "_auto_config", "_auto_get_config")
_CARRIED += ("_saved_model_inputs_spec", "_saved_model_args_spec", "_saved_model_kwargs_spec")
_CARRIED += ("_supports_masking", "_activity_regularizer", "activity_regularizer", "_input_spec")
_CARRIED += ("_convert_input_args", "_allow_non_tensor_positional_args", "_callable_losses")


def reduce(value: Any, roots: set[str]) -> Reduced | None:
    flavour = next((name for name in ("tf_keras", "keras") if name in roots), None)
    if flavour is None:
        return None
    keras, kind = importlib.import_module(flavour), type(value)
    is_own = kind.__module__.startswith(_OWN)
    if flavour == "keras" and isinstance(value, keras.Variable):
        return _variable, (
            value.numpy(),
            value.dtype,
            value.trainable,
            value.name,
            value.regularizer,
            value.constraint,
            value.aggregation,
            value.synchronization,
        )
    if isinstance(value, keras.callbacks.History):
        return _history, (kind, dict(value.history), list(value.epoch), value.params)
    if isinstance(value, keras.metrics.Metric) and is_own:
        return _from_config, (keras.__name__, kind, value.get_config(), _custom_objects(value))
    if hasattr(value, "apply_gradients"):
        return _from_config, (keras.__name__, kind, value.get_config(), _custom_objects(value))
    if isinstance(value, (keras.layers.Layer, keras.metrics.Metric)):
        return _reduce_layer(keras, value)
    if isinstance(value, (list, dict, set)):  # Keras's tracked containers
        plain = next(base for base in (list, dict, set) if isinstance(value, base))
        return plain, (plain(value),)
    if isinstance(value, keras.losses.Loss) or kind.__name__ == "SeedGenerator":
        if kind.__name__ == "SeedGenerator":
            return kind, (value._initial_seed,)
        return copyreg.__newobj__, (kind,), vars(value)  # type: ignore[attr-defined]
    return None


def _variable(
    value: Any,
    dtype: str,
    trainable: bool,
    name: str,
    regularizer: Any,
    constraint: Any,
    aggregation: str,
    synchronization: str,
) -> Any:
    import keras

    variable = keras.Variable(
        value,
        dtype=dtype,
        trainable=trainable,
        name=name,
        aggregation=aggregation,
        synchronization=synchronization,
    )
    variable.regularizer, variable.constraint = regularizer, constraint
    return variable


def _history(kind: type, history: dict[str, Any], epochs: list[int], params: Any) -> Any:
    result = kind()
    result.history, result.epoch, result.params = history, epochs, params
    return result


def _from_config(flavour: str, kind: Any, config: dict[str, Any], custom: dict[str, Any]) -> Any:
    with importlib.import_module(flavour).utils.custom_object_scope(custom):
        return kind.from_config(config)


def _custom_objects(root: Any) -> dict[str, Any]:
    """The user's functions and classes that a built-in object's config names."""
    found: dict[str, Any] = {}
    seen, pending = set(), list(vars(root).values())
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        named = value if isinstance(value, types.FunctionType) else type(value)
        if isinstance(value, (list, tuple)) and not (value and isinstance(value[0], (str, int))):
            pending += value
        elif isinstance(value, types.FunctionType) or hasattr(named, "get_config"):
            if not (named.__module__ or "").startswith(_OWN):
                found[named.__name__] = named
                for flavour in ("keras", "tf_keras"):
                    with contextlib.suppress(KeyError):
                        saving = importlib.sys.modules[flavour].saving  # type: ignore[attr-defined]
                        found[saving.get_registered_name(named)] = named
            if named is not value:
                pending += getattr(value, "__dict__", {}).values()
    return found


def _reduce_layer(keras: Any, layer: Any) -> Reduced:
    kind, flavour = type(layer), keras.__name__
    is_own = kind.__module__.startswith(_OWN)
    is_graph = isinstance(layer, keras.Sequential) or bool(getattr(layer, "_nodes_by_depth", None))
    state: dict[str, Any] = {}
    if isinstance(layer, keras.Model):
        state = {"history": vars(layer).get("history"), "compiled": _compiled(layer)}
    if is_graph:
        state["attributes"] = (
            {}
            if is_own
            else _attributes(layer, _blank_graph(flavour, isinstance(layer, keras.Sequential)))
        )
        make, parts = _describe_graph(keras, layer)
        return make, (flavour, kind, layer.name, layer.trainable, *parts), state, None, None, _fill
    if is_own and isinstance(layer, keras.layers.Lambda):
        config = {
            k: getattr(layer, k, None) or getattr(layer, f"_{k}", None)
            for k in ("function", "output_shape", "mask", "arguments")
        }
        if flavour == "tf_keras":
            config["output_shape"] = layer._output_shape
        return functools.partial(kind, **config, name=layer.name, dtype=layer.dtype_policy.name), ()
    if is_own:
        made = (flavour, kind, layer.get_config(), _custom_objects(layer))
        return _built, (made, layer.get_build_config() if layer.built else None, _stored(layer))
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
    with _locally():
        return frozenset(
            vars(type("Blank", (parent,), methods if base == "Metric" else {})(name="blank"))
        )


@functools.cache
def _blank_graph(flavour: str, sequential: bool) -> frozenset[str]:
    keras = importlib.import_module(flavour)
    with _locally():
        given, layer = keras.Input([1], name="blank"), keras.layers.Identity(name="same")
        model = (
            keras.Sequential([given, layer], name="m")
            if sequential
            else keras.Model(given, layer(given), name="m")
        )
    return frozenset(vars(model))


@contextlib.contextmanager
def _locally() -> Iterator[None]:
    """tf-keras gives a new model variables, and under a strategy that takes all ranks."""
    import tensorflow as tf

    if not tf.distribute.has_strategy():
        yield
        return
    from sparktf.training._tensorflow import outside_strategy

    with outside_strategy():
        yield


def _attributes(layer: Any, inherited: frozenset[str]) -> dict[str, Any]:
    """What the user's class added. A traced method is an attribute too, and is traced again."""
    return {
        name: value
        for name, value in vars(layer).items()
        if name not in inherited
        and name not in _TRANSIENT
        and name not in _CARRIED
        and not name.startswith("_self_")
        and not (hasattr(value, "python_function") and hasattr(type(layer), name))
    }


def _bare(kind: Any, base: Any, options: Mapping[str, Any]) -> Any:
    layer = base.__new__(kind)
    base.__init__(layer, **options)
    return layer


def _fill(layer: Any, state: Mapping[str, Any]) -> None:
    for name, variables in state.get("variables", {}).items():
        for variable in variables:
            tracker = vars(layer).get("_tracker")
            if tracker is not None:
                tracker.add_to_store(name[1:], variable)
            else:
                vars(layer)[name].append(variable)
    tracker = vars(layer).get("_tracker")
    if tracker is not None:
        tracker.unlock()
    for name, value in state.get("attributes", {}).items():
        setattr(layer, name, value)
    vars(layer).pop("_auto_config", None) if "carried" in state else None
    vars(layer).update(state.get("carried", {}))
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
    return arguments, [np.asarray(v.numpy()) for v in _optimizer_variables(model.optimizer)]


def _compile(model: Any, arguments: dict[str, Any], values: list[Any]) -> None:
    # The user's own compile() may take other arguments; what it set came with the attributes.
    base = next(
        kind
        for kind in type(model).__mro__
        if kind.__name__ == "Model" and kind.__module__.startswith(_OWN)
    )
    base.compile(model, **arguments)
    optimizer = model.optimizer
    if len(values) > len(_optimizer_variables(optimizer)) and hasattr(optimizer, "build"):
        optimizer.build(model.trainable_variables)
    variables = _optimizer_variables(optimizer)
    if [tuple(v.shape) for v in variables] == [value.shape for value in values]:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def _stored(root: Any) -> list[dict[str, Any]]:
    """The state of a built-in layer and of those inside it."""
    stores = []
    for layer in root._flatten_layers():
        store: dict[str, Any] = {}
        if hasattr(layer, "lookup_table"):
            learned = layer.input_vocabulary is None or isinstance(layer.input_vocabulary, str)
            if learned and layer.lookup_table.size() > 0:
                weights = layer.idf_weights.numpy() if layer.output_mode == "tf_idf" else None
                store["vocabulary"] = (layer.get_vocabulary(), weights)
        elif not hasattr(layer, "_lookup_layer"):
            variables: dict[str, Any] = {}
            layer.save_own_variables(variables)
            store["variables"] = {
                k: v.numpy() if hasattr(v, "numpy") else v for k, v in variables.items()
            }
        stores.append(store)
    return stores


def _built(
    made: tuple[Any, ...], build: dict[str, Any] | None, stores: list[dict[str, Any]]
) -> Any:
    flavour, kind, config, custom = made
    if isinstance(config.get("vocabulary"), str):  # the file may not exist here
        config = {**config, "vocabulary": None, "vocabulary_size": None}
    root = _from_config(flavour, kind, config, custom)
    for layer, store in zip(root._flatten_layers(), stores, strict=False):
        if "vocabulary" in store:
            layer.set_vocabulary(*store["vocabulary"])
    if build and not root.built:
        root.build_from_config(build)
    for layer, store in zip(root._flatten_layers(), stores, strict=True):
        if store.get("variables"):
            layer.load_own_variables(store["variables"])
    return root


@dataclass(frozen=True)
class _Tensor:
    """Stands for a symbolic tensor in a recorded call."""

    index: int


def _describe_graph(keras: Any, model: Any) -> tuple[Any, tuple[Any, ...]]:
    is_legacy = keras.__name__ == "tf_keras"
    tree = importlib.import_module("tensorflow").nest if is_legacy else keras.tree

    def describe_input(tensor: Any) -> dict[str, Any]:
        layer = tensor._keras_history[0]
        config = layer.get_config()
        return (
            {**config, "type_spec": tensor.type_spec}
            if is_legacy and tensor.shape.rank is None
            else config
        )

    if isinstance(model, keras.Sequential):
        first = (
            [describe_input(model.inputs[0])]
            if getattr(model, "inputs", None) and len(model.inputs) == 1
            else []
        )
        return _sequential, (first, list(model.layers))
    numbers = {id(tensor): _Tensor(at) for at, tensor in enumerate(model.inputs)}

    def mark(structure: Any) -> Any:
        return tree.map_structure(lambda value: numbers.get(id(value), value), structure)

    calls = []
    for depth in sorted(model._nodes_by_depth, reverse=True):
        for node in model._nodes_by_depth[depth]:
            outputs = tree.flatten(node.outputs)
            if node.is_input or all(id(tensor) in numbers for tensor in outputs):
                continue
            if is_legacy:
                layer, args, kwargs = node.layer, node.call_args, node.call_kwargs
            else:
                layer, args, kwargs = node.operation, node.arguments.args, node.arguments.kwargs
                kwargs = {
                    k: v
                    for k, v in kwargs.items()
                    if not (k.endswith("mask") and _is_implied(tree, v, numbers))
                }
            marks = [numbers.setdefault(id(t), _Tensor(len(numbers))) for t in outputs]
            calls.append((layer, mark(tuple(args)), mark(dict(kwargs)), marks))
    given, returned = (
        (model.input, model.output) if is_legacy else (model._inputs_struct, model._outputs_struct)
    )
    return _functional, (
        list(map(describe_input, model.inputs)),
        mark(given),
        calls,
        mark(returned),
    )


def _is_implied(tree: Any, mask: Any, numbers: Mapping[int, Any]) -> bool:
    return all(part is None for part in tree.flatten(mask))


def _input(keras: Any, config: dict[str, Any]) -> Any:
    return keras.layers.InputLayer.from_config(config).output


def _sequential(
    flavour: str, kind: Any, name: str, trainable: bool, first: list[Any], layers: list[Any]
) -> Any:
    keras = importlib.import_module(flavour)
    model = kind.__new__(kind)
    keras.Sequential.__init__(
        model, [*(_input(keras, config) for config in first), *layers], name=name
    )
    model._trainable = trainable
    return model


def _functional(
    flavour: str,
    kind: Any,
    name: str,
    trainable: bool,
    inputs: list[Any],
    given: Any,
    calls: list[Any],
    returned: Any,
) -> Any:
    keras = importlib.import_module(flavour)
    tree = importlib.import_module("tensorflow").nest if flavour == "tf_keras" else keras.tree
    tensors = {_Tensor(at): _input(keras, config) for at, config in enumerate(inputs)}

    def resolve(structure: Any) -> Any:
        return tree.map_structure(lambda v: tensors[v] if isinstance(v, _Tensor) else v, structure)

    extras = []
    for layer, args, kwargs, outputs in calls:
        if type(layer).__name__ in ("AddLoss", "AddMetric"):  # tf-keras's model.add_loss(tensor)
            extras.append((layer, resolve(args)[0]))
        else:
            made = tree.flatten(layer(*resolve(args), **resolve(kwargs)))
            tensors.update(zip(outputs, made, strict=True))
    model = kind.__new__(kind)
    functional = next(base for base in kind.__mro__ if base.__name__ == "Functional")
    functional.__init__(model, resolve(given), resolve(returned), name=name)
    model._trainable = trainable
    for layer, tensor in extras:
        model.add_loss(tensor) if type(layer).__name__ == "AddLoss" else model.add_metric(
            tensor, layer.metric_name
        )
    return model
