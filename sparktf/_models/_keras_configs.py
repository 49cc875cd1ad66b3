"""Any process: Keras's own objects, which go by their config and their weights."""

from __future__ import annotations

import importlib
import threading
import types
from typing import Any

from sparktf._models._tensorflow_objects import variable_of
from sparktf._train_state import shards_of

_PACKAGES = ("keras.", "tf_keras.")
_swapping = threading.Lock()


def is_own(kind: Any) -> bool:
    return (kind.__module__ or "").startswith(_PACKAGES)


def reduce(keras: Any, value: Any) -> tuple[Any, ...]:
    """A metric or an optimizer, without its state."""
    config = value.get_config()
    return _from_config, (keras.__name__, type(value), config, _custom_objects(keras, value))


def reduce_layer(keras: Any, layer: Any) -> tuple[Any, ...]:
    """A config cannot hold a lambda's globals, so the user's activations travel in the state."""
    with _swapping:
        layers = list(layer._flatten_layers())
        states = list(map(_state, layers))
        swapped = {
            at: state["activation"] for at, state in enumerate(states) if "activation" in state
        }
        try:
            for at, activation in swapped.items():
                layers[at].activation = _named(activation)
            *made, custom = reduce(keras, layer)[1]
        finally:
            for at, activation in swapped.items():
                layers[at].activation = activation
    # Until the state is put back, a copy needs any function that keeps the shape.
    custom["sparktf_activation"] = keras.activations.linear
    return _built, ((*made, custom), states)


def _named(activation: Any) -> Any:
    """`activation` under a name that a config can hold. Other threads may call it meanwhile."""

    def sparktf_activation(values: Any) -> Any:
        return activation(values)

    return sparktf_activation


def _from_config(flavour: str, kind: Any, config: dict[str, Any], custom: dict[str, Any]) -> Any:
    # These bytes are a pickle already, so safe mode would protect nothing.
    serialization = importlib.import_module(f"{flavour}.src.saving.serialization_lib")
    keras = importlib.import_module(flavour)
    with keras.utils.custom_object_scope(custom), serialization.SafeModeScope(False):
        return kind.from_config(config)


def _custom_objects(keras: Any, root: Any) -> dict[str, Any]:
    """The user's functions and classes that a built-in object's config names."""
    found: dict[str, Any] = {}
    if type(root).__name__ == "TFOpLambda":  # its config has the op's public name
        return found
    seen, pending = set(), list(vars(root).values())
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        named = value if isinstance(value, types.FunctionType) else type(value)
        if isinstance(value, (list, tuple)) and not (value and isinstance(value[0], (str, int))):
            pending += value
        elif named is value or hasattr(named, "get_config"):
            if not is_own(named):
                found[named.__name__] = found[keras.saving.get_registered_name(named)] = named
            if named is not value:
                pending += getattr(value, "__dict__", {}).values()
    return found


def _state(layer: Any) -> dict[str, Any]:
    state: dict[str, Any] = {"build": layer.get_build_config() if layer.built else None}
    # A config freezes only the outer layer, and none of the inner ones that it builds.
    state["trainable"] = layer.trainable, [v.trainable for v in _own_variables(layer)]
    if "sparktf_numberings" in vars(layer):
        state["numberings"] = layer.sparktf_numberings
    activation = vars(layer).get("activation")
    if isinstance(activation, types.FunctionType) and not is_own(activation):
        state["activation"] = activation
    if hasattr(layer, "lookup_table"):
        learned = layer.input_vocabulary is None or isinstance(layer.input_vocabulary, str)
        if learned and layer.lookup_table.size() > 0:
            weights = layer.idf_weights.numpy() if layer.output_mode == "tf_idf" else None
            state["vocabulary"] = (layer.get_vocabulary(), weights)
    elif type(vars(layer).get("embeddings")).__name__ == "ShardedVariable":
        state["variables"] = {"0": layer.embeddings.numpy()}
    elif (shards := _shards_of_embedding(layer)) is not None:
        state["variables"] = {"0": shards}
    elif not hasattr(layer, "_lookup_layer"):
        variables: dict[str, Any] = {}
        layer.save_own_variables(variables)
        state["variables"] = {
            key: value.numpy() if hasattr(value, "numpy") else value
            for key, value in variables.items()
        }
    return state


def _shards_of_embedding(layer: Any) -> Any:
    if not hasattr(layer, "embeddings_initializer") or len(layer.weights) != 1:
        return None
    return shards_of(variable_of(layer.weights[0]))


def _built(made: tuple[Any, ...], states: list[Any]) -> Any:
    flavour, kind, config, custom = made
    if isinstance(config.get("vocabulary"), str):  # the file may not exist here
        config = {**config, "vocabulary": None, "vocabulary_size": None}
    root = _from_config(flavour, kind, config, custom)
    for layer, state in zip(root._flatten_layers(), states, strict=False):
        if "vocabulary" in state:
            layer.set_vocabulary(*state["vocabulary"])
        if "activation" in state:
            layer.activation = state["activation"]
        if "numberings" in state:
            vars(layer)["sparktf_numberings"] = state["numberings"]
    drawn_by = vars(root).get("embeddings_initializer")
    if drawn_by is not None and states[0].get("variables"):  # drawing takes twice a table's memory
        root.embeddings_initializer = importlib.import_module(flavour).initializers.Zeros()
    if states[0]["build"] and not root.built:
        root.build_from_config(states[0]["build"])
    if drawn_by is not None:
        root.embeddings_initializer = drawn_by
    for layer, state in zip(root._flatten_layers(), states, strict=True):
        if state["build"] and not layer.built:
            layer.build_from_config(state["build"])
        if state.get("variables"):
            layer.load_own_variables(state["variables"])
        layer._trainable, flags = state["trainable"]
        for variable, flag in zip(_own_variables(layer), flags, strict=False):
            variable.trainable = flag
    return root


def _own_variables(layer: Any) -> list[Any]:
    """Those that Keras 3 can freeze one by one."""
    return list(vars(layer).get("_trainable_variables", ()))
