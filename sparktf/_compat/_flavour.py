"""Child process: the interface behind which Keras 3 and tf-keras look alike."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import tensorflow as tf

from sparktf._compat._types import Layer, Logs, Model


class Examples(NamedTuple):
    """Data in any form that `fit` takes."""

    x: Any
    y: object = None
    sample_weight: object = None


@dataclass(frozen=True)
class Batching:
    """The arguments of `fit` that say how data becomes batches."""

    batch_size: int | None = None
    steps: int | None = None
    shuffle: bool | str = False
    class_weight: dict[int, float] | None = None


@dataclass(frozen=True)
class Adapted:
    """Any input that Keras accepts, as a dataset, with what to call around each pass."""

    dataset: tf.data.Dataset
    steps: int | None
    begin: Callable[[], None] = lambda: None
    end: Callable[[], None] = lambda: None


class KerasFlavour(abc.ABC):
    #: Whether Keras has AutoGraph convert a step.
    autograph: bool

    def __init__(self, api: ModuleType) -> None:
        self.api = api

    @abc.abstractmethod
    def adapt(self, model: Model, data: Examples, batching: Batching) -> Adapted: ...

    @abc.abstractmethod
    def split(self, data: Examples, fraction: float) -> tuple[Examples, Examples]:
        """The rows to train on, and those that `validation_split` holds out."""

    @abc.abstractmethod
    def require_compiled(self, model: Model, method: str) -> None: ...

    @abc.abstractmethod
    def in_order(self, model: Model, logs: Logs) -> float | list[float]:
        """The logs as `evaluate` returns them without `return_dict`."""

    @abc.abstractmethod
    def steps_per_execution(self, model: Model) -> int: ...

    @abc.abstractmethod
    def variable(self, weight: tf.Variable) -> tf.Variable:
        """TensorFlow's variable behind a weight."""

    @abc.abstractmethod
    def weights(self, model: Any) -> list[tf.Variable]: ...

    @abc.abstractmethod
    def other_state(self, model: Model) -> list[tf.Variable]:
        """The variables of the optimizer and of seed generators."""

    @abc.abstractmethod
    def metric_state(self, model: Model) -> list[tf.Variable]: ...

    def capped(self, what: str, asked: int | None) -> int | None:
        """`epochs` or `steps_per_epoch`, under the limit that Keras's config sets for debugging."""
        return asked

    def verbosity(self, verbose: int | str) -> int | str:
        return verbose

    def as_compiled(self, model: Model) -> contextlib.AbstractContextManager[None]:
        """Inside it, layers are as frozen as Keras would have them in a step."""
        return contextlib.nullcontext()

    def count_step(self, model: Model, training: bool, steps: int) -> None:  # noqa: B027
        """Advance the counter that the TensorBoard callback reads, where there is one."""

    def validates(self, model: Model, epoch: int, frequency: int | list[int]) -> bool:
        return bool(model._should_eval(epoch, frequency))

    def call_directly(self, callbacks: object) -> None:
        """Keras 3 hands batch hooks to a thread, which only costs time once logs are floats."""
        vars(callbacks).update({"_async_train": False, "_async_test": False})

    def layers(self, model: Model) -> list[Layer]:
        return list(model._flatten_layers())

    def optimizers(self, model: Model) -> list[Any]:
        """The compiled one, and those that the model keeps as attributes, as a GAN does."""
        held = [*tf.nest.flatten(model.optimizer), *vars(model).values()]
        found = [one for one in held if hasattr(type(one), "apply_gradients")]
        return list({id(optimizer): optimizer for optimizer in found}.values())

    def compile_arguments(self, model: Model) -> Mapping[str, Any]:
        return dict(getattr(getattr(model, "_compile_config", None), "config", {}))

    def _whole(self, weights: Iterable[tf.Variable]) -> list[tf.Variable]:
        """Each variable once. A table that is partitioned over servers counts as one."""
        found = [vars(weight).get("sparktf_table", self.variable(weight)) for weight in weights]
        return list({id(variable): variable for variable in found}.values())
