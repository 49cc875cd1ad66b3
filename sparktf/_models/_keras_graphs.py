"""Any process: a Functional or Sequential model, as its layers and the calls that join them."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Tensor:
    """Stands for a symbolic tensor in a recorded call."""

    index: int


def describe(keras: Any, model: Any) -> tuple[Any, tuple[Any, ...]]:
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
                    if not (k.endswith("mask") and _is_absent(tree, v))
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


def _is_absent(tree: Any, mask: Any) -> bool:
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
    # Keras adds that base to a subclass only when the process first makes one.
    functional = next((base for base in kind.__mro__ if base.__name__ == "Functional"), keras.Model)
    functional.__init__(model, resolve(given), resolve(returned), name=name)
    model._trainable = trainable
    for layer, tensor in extras:
        model.add_loss(tensor) if type(layer).__name__ == "AddLoss" else model.add_metric(
            tensor, layer.metric_name
        )
    return model
