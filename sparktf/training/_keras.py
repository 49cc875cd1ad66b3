"""Child process: the one place that knows Keras's internals, and how its two flavours differ."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from sparktf.training import _lookups, _replica, _tensorflow
from sparktf.training._patching import find, unexpected, wrap


@dataclass(frozen=True)
class Adapted:
    """Any input that Keras accepts, as a dataset."""

    dataset: Any
    steps: int | None
    begin: Callable[[], None] = lambda: None
    end: Callable[[], None] = lambda: None


class Keras3:
    autograph = False
    _TRAINER = "src.backend.tensorflow.trainer"

    def __init__(self, keras: Any) -> None:
        self.api = keras
        self._adapters = self._internal("src.trainers.data_adapters")
        self.split = find(
            self._internal("src.trainers.data_adapters.array_slicing"), "train_validation_split"
        )
        self._require("_flatten_metrics_in_order _should_eval _assert_compile_called")

    def _internal(self, name: str) -> Any:
        try:
            return importlib.import_module(f"{self.api.__name__}.{name}")
        except ImportError:
            raise unexpected(f"{name} is missing") from None

    def _require(self, methods: str) -> None:
        for name in [*methods.split(), "_flatten_layers"]:
            find(self.api.Model, name)

    def install(self) -> None:
        @wrap(self.api.Model, "distribute_strategy")
        def distribute_strategy(stock: Any, model: Any) -> Any:
            return tf.distribute.get_strategy() if _tensorflow.is_outside() else stock(model)

        self._sum_before_applying()
        self._read_rows_only()

    def _read_rows_only(self) -> None:
        for ops in (self.api.ops, self._internal("src.ops")):
            _lookups.install_keras(ops, self.api.Variable)

    def _sum_before_applying(self) -> None:
        """Under strategy.run, Keras 3 would clip and accumulate each replica's own part."""
        for optimizer in (self.api.optimizers.Optimizer, self.api.optimizers.LossScaleOptimizer):

            @wrap(optimizer, "apply", "grads trainable_variables")
            def apply(stock: Any, self: Any, grads: Any, trainable_variables: Any = None) -> Any:
                context = tf.distribute.get_replica_context()
                mirrored = context is not None and hasattr(context.strategy.extended, "_devices")
                if _replica.current():  # whose gradients are those of all replicas already
                    with _replica.Alone().active():
                        return stock(self, grads, trainable_variables)
                if not mirrored:
                    return stock(self, grads, trainable_variables)
                summed = iter(context.all_reduce("SUM", [g for g in grads if g is not None]))
                with _replica.Alone().active():
                    whole = [None if g is None else next(summed) for g in grads]
                    return stock(self, whole, trainable_variables)

    def adapt(self, model: Any, x: Any, y: Any, weight: Any, **options: Any) -> Adapted:
        adapter = find(self._adapters, "get_data_adapter")(x, y, weight, **options)
        return Adapted(
            adapter.get_tf_dataset(),
            adapter.num_batches,
            adapter.on_epoch_begin,
            adapter.on_epoch_end,
        )

    def require_compiled(self, model: Any, method: str) -> None:
        model._assert_compile_called(method)

    def validates(self, model: Any, epoch: int, frequency: Any) -> bool:
        return bool(model._should_eval(epoch, frequency))

    def in_order(self, model: Any, logs: dict[str, Any]) -> Any:
        return model._flatten_metrics_in_order(logs)

    def steps_per_execution(self, model: Any) -> int:
        return int(model.steps_per_execution)

    def verbosity(self, verbose: Any) -> Any:
        return verbose

    def as_compiled(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def call_directly(self, callbacks: Any) -> None:
        """Keras 3 hands batch hooks to a thread, which only costs time once logs are floats."""
        callbacks._async_train = callbacks._async_test = False

    def count_step(self, model: Any, training: bool, steps: int) -> None:
        """Advance the counter that the TensorBoard callback reads, where there is one."""

    def layers(self, model: Any) -> list[Any]:
        return list(model._flatten_layers())

    def variable(self, weight: Any) -> Any:
        return weight if isinstance(weight, tf.Variable) else weight.value

    def weights(self, model: Any) -> list[Any]:
        return self._whole(model.weights)

    def _whole(self, weights: Any) -> list[Any]:
        """Each variable once. A table that is partitioned over servers counts as one."""
        found = [vars(weight).get("sparktf_table", self.variable(weight)) for weight in weights]
        return list({id(variable): variable for variable in found}.values())

    def other_state(self, model: Any) -> list[Any]:
        """The variables of the optimizer and of seed generators."""
        known = {id(weight) for weight in model.weights}
        others = [v for v in model.variables if id(v) not in known]
        return [self.variable(v) for v in [*others, *getattr(model.optimizer, "variables", ())]]

    def metric_state(self, model: Any) -> list[Any]:
        return [self.variable(v) for v in model.metrics_variables]

    def adaptable(self) -> list[type]:
        layers = self.api.layers
        lookup = find(self._internal("src.layers.preprocessing.index_lookup"), "IndexLookup")
        own = [layers.StringLookup, layers.IntegerLookup, layers.TextVectorization, lookup]
        return [layers.Normalization, layers.Discretization, *own]


class TfKeras(Keras3):
    autograph = True

    def __init__(self, keras: Any) -> None:
        self.api = keras
        self._adapters = self._internal("src.engine.data_adapter")
        self._training = self._internal("src.engine.training")
        self.split = find(self._adapters, "train_validation_split")
        self._require("_should_eval _assert_compile_was_called")

    def _sum_before_applying(self) -> None:
        """tf-keras does that itself. Within our step it would be the second time."""

        @wrap(self._internal("src.optimizers.utils"), "all_reduce_sum_gradients")
        def sum_gradients(stock: Any, *args: Any, **kwargs: Any) -> Any:
            with _replica.Alone().active() if _replica.current() else contextlib.nullcontext():
                return stock(*args, **kwargs)

    def _read_rows_only(self) -> None:
        """tf-keras asks TensorFlow for just that."""

    def install(self) -> None:
        super().install()

        # Its own loop gets no logs from a step under parameter servers. Ours does.
        wrap(self.api.callbacks.CallbackList, "_disallow_batch_hooks_in_ps_strategy")(
            lambda stock, callbacks: None
        )

        @wrap(
            self._internal("src.mixed_precision.loss_scale_optimizer"),
            "strategy_supports_loss_scaling",
        )
        def supports_loss_scaling(stock: Any) -> bool:
            """It fears several replicas on one variable, and a step on a worker has one."""
            strategy = tf.distribute.get_strategy()
            return stock() or isinstance(strategy, tf.distribute.ParameterServerStrategy)

        # It would divide a fixed batch size among the replicas, and refuse a stateful RNN.
        utilities = self._internal("src.distribute.distributed_training_utils")
        wrap(utilities, "global_batch_size_supported")(lambda stock, strategy: False)

        @wrap(self.api.layers.RNN, "__init__")
        def create_rnn(stock: Any, /, *args: Any, **kwargs: Any) -> None:
            with _tensorflow.outside_strategy():
                stock(*args, **kwargs)

        @wrap(self.api.losses.Loss, "_get_reduction")
        def reduction(stock: Any, loss: Any) -> Any:
            """It refuses a mean under a strategy, which our step computes over the whole batch."""
            is_mean = loss.reduction in ("auto", "sum_over_batch_size")
            return "sum_over_batch_size" if is_mean and _replica.current() else stock(loss)

    def adapt(self, model: Any, x: Any, y: Any, weight: Any, **options: Any) -> Adapted:
        class_weight, steps = options.pop("class_weight"), options.pop("steps_per_epoch")
        if isinstance(x, tf.data.Dataset):  # its adapter only checks, and refuses endless data
            steps = steps or 1
        adapter = find(self._adapters, "select_data_adapter")(x, y)(
            x, y, sample_weights=weight, steps=steps, epochs=1, model=model, **options
        )
        dataset = adapter.get_dataset()
        if class_weight:
            dataset = dataset.map(find(self._adapters, "_make_class_weight_map_fn")(class_weight))
        return Adapted(dataset, adapter.get_size(), end=adapter.on_epoch_end)

    def require_compiled(self, model: Any, method: str) -> None:
        model._assert_compile_was_called()

    def in_order(self, model: Any, logs: dict[str, Any]) -> Any:
        return find(self._training, "flatten_metrics_in_order")(logs, model.metrics_names)

    def steps_per_execution(self, model: Any) -> int:
        return int(model._steps_per_execution.numpy())

    def verbosity(self, verbose: Any) -> Any:
        interactive = self.api.utils.is_interactive_logging_enabled()
        return (1 if interactive else 2) if verbose == "auto" else verbose

    @contextlib.contextmanager
    def as_compiled(self, model: Any) -> Iterator[None]:
        with find(self._training, "training_utils.RespectCompiledTrainableState")(model):
            yield

    def count_step(self, model: Any, training: bool, steps: int) -> None:
        (model._train_counter if training else model._test_counter).assign(steps)

    def weights(self, model: Any) -> list[Any]:
        found = [
            w
            for layer in self.layers(model)
            for w in layer._trainable_weights + layer._non_trainable_weights
        ]
        metrics = {id(v) for v in self.metric_state(model)}
        return self._whole(w for w in found if _is_variable(w) and id(w) not in metrics)

    def variable(self, weight: Any) -> Any:
        return weight

    def other_state(self, model: Any) -> list[Any]:
        found = []
        for optimizer in tf.nest.flatten(model.optimizer):
            variables = optimizer.variables
            found += list(variables() if callable(variables) else variables)
            rate = getattr(optimizer, "inner_optimizer", optimizer).learning_rate
            scale = getattr(optimizer, "_loss_scale", None)
            found += [rate, *getattr(scale, "_weights", {}).values()]
        return [v for v in found if _is_variable(v)]

    def metric_state(self, model: Any) -> list[Any]:
        return list({id(v): v for metric in model.metrics for v in metric.variables}.values())

    def adaptable(self) -> list[type]:
        return [find(self._internal("src.engine.base_preprocessing_layer"), "PreprocessingLayer")]


def _is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or type(value).__name__ == "ShardedVariable"


def flavour_of(keras: Any) -> Keras3:
    if keras.__name__ == "tf_keras":
        return TfKeras(keras)
    if not keras.__version__.startswith("3.") or keras.backend.backend() != "tensorflow":
        raise unexpected("this is not Keras 3 on its TensorFlow backend")
    return Keras3(keras)
