"""Child process: one call of Keras's own `evaluate` or `fit`, to which we supply three things.

They are the step (`StepFunction`), the batches (`Feed`), and a last callback that keeps the ranks
together. `Call` has what `evaluate` needs, and `Fit` adds to it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol

import tensorflow as tf

from sparktf import _context
from sparktf._checkpoints._fit import CheckpointOptions, Resumable
from sparktf._checkpoints._numberings import ModelIds
from sparktf._checkpoints._settings import model_settings
from sparktf._checkpoints._warm_start import WarmStart
from sparktf._checkpoints._writing import Peers
from sparktf._compat._flavour import BatchSource, KerasFlavour, Logs, Model, Specs, Tensors
from sparktf._timing import Work, stopwatch
from sparktf._training.loop import _inputs, _table_ids
from sparktf._training.loop._inputs import InputData
from sparktf._training.loop._reporting import Callbacks
from sparktf._training.step._graph import Traced
from sparktf._training.step._program import StepOptions
from sparktf._training.step._tracing import Step, with_autograph
from sparktf._training.workers._shards import answer_remaining_requests
from sparktf._training.workers._weights import copy_chiefs_values
from sparktf._training.workers._workers import Workers, all_workers, from_each, require_same
from sparktf.errors import DataError, SparkTFError

_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating"}


class StepFunction:
    """As Keras's own, it keeps its traces until `compile` or `force=True` replaces it."""

    def __init__(
        self,
        keras: KerasFlavour,
        model: Model,
        name: str,
        options: StepOptions,
        run: Callable[[StepFunction, Any], Logs],
    ) -> None:
        """`name` is "train" or "test". `run` is given this and Keras's iterator."""
        self.model, self.name, self._run = model, name, run
        self.stock = getattr(model, f"{name}_function")
        self.traces_each_shape = keras.traces_each_shape(model, self.stock)
        self._method, self._autograph = getattr(model, f"{name}_step"), keras.autograph
        self._options = replace(options, is_compiled=bool(model.jit_compile))
        self._steps: list[Step] = []

    def __call__(self, iterator: Any) -> Logs:
        return self._run(self, iterator)

    def compute(self, batch: Tensors) -> Logs:
        """The model's step."""
        return with_autograph(self._method, self._autograph)(batch)

    def new_step(self, spec: Specs) -> Step:
        step = Step(self.compute, spec, all_workers(), self.name, self._options)
        if not self.model.run_eagerly:
            step.trace()
        elif all_workers().count > 1:
            raise SparkTFError("run_eagerly=True works on one slot only. Debug with num_slots=1.")
        return step

    def step_for(self, spec: Specs, widens: bool = True) -> Step:
        """As `tf.function(reduce_retracing=True)` would choose, or trace, one."""
        alike = [step for step in self._steps if _common(spec, step.spec) is not None]
        for step in alike:
            if _common(spec, step.spec) == step.spec and (widens or step.spec == spec):
                return step
        for step in alike if widens else ():
            spec = _common(spec, step.spec)
        self._steps.append(self.new_step(spec))
        return self._steps[-1]


def _common(one: Specs, other: Specs) -> Specs:
    """The narrowest spec that holds the batches of both, if there is one."""

    def widened(a: tf.TypeSpec | None, b: tf.TypeSpec | None) -> tf.TypeSpec | None:
        found = None if a is None or b is None else a.most_specific_common_supertype([b])
        if found is None and (a, b) != (None, None):
            raise TypeError
        return found

    try:
        return tf.nest.map_structure(widened, one, other)
    except (TypeError, ValueError):
        return None


class Steps(Resumable, Protocol):
    """One model's training or evaluation steps over one input."""

    workers: Workers
    #: The steps of one pass over the data, where that is known.
    length: int | None
    #: Whether this worker asks, with its next step, that all stop.
    asks_to_stop: bool

    def rehearse(self, function: StepFunction) -> None:
        """Trace a step that never runs. It creates whatever variables the model still lacks."""

    def traced(self) -> Traced | None:
        """The step as one process would run it, unless it runs eagerly."""

    def rewind(self) -> None:
        """Keras has asked for a new pass over the data."""

    def begin_epoch(self, steps_left: int | None) -> None: ...

    def ready(self, function: StepFunction) -> object:
        """Prepare the next step. Gives an object that stands for its trace, or None at the end."""

    def take(self) -> Logs:
        """Run the step that is ready."""

    def anyone_asked_to_stop(self) -> bool:
        """Whether some worker did when the last step began."""

    def last_batches(self) -> list[Tensors]:
        """This worker's part of the last two, where it has them."""

    def end_epoch(self) -> None:
        """Afterwards no step is under way."""

    def end_pass(self) -> None: ...

    def close(self) -> None: ...


#: Makes the steps over an input. The last argument is True for training.
StepsFactory = Callable[[InputData, bool], Steps]


@dataclass
class LoopOptions:
    """What the runner asks of every `fit` in this process. A new trial changes some of it."""

    steps: StepsFactory
    step: StepOptions
    curves: str | None  # TensorBoard's folder
    checkpoints: CheckpointOptions | None = None
    warm_start: WarmStart | None = None
    has_other_bar: bool = False  # the driver draws the progress
    hooks: Mapping[str, Callable[..., None]] = field(default_factory=dict)  # for a LambdaCallback
    fit_numbers: itertools.count[int] = field(default_factory=itertools.count)


@dataclass(eq=False)
class Feed:
    """Keras takes it for a dataset and for that one's iterator, and hands it to the step."""

    call: Call
    data: InputData
    steps: Steps
    source: BatchSource | None = None
    trace: object = None  # of the last step
    taken: int = 0  # steps in all
    last_taken: int = 0  # by the last call of the step function
    is_spent: bool = False  # as an iterator is, until Keras asks for a new one

    def __iter__(self) -> Feed:
        self.steps.rewind()
        self.is_spent = False
        return self

    def ready(self, function: StepFunction) -> object:
        """The next step's trace, or None at the end of the data."""
        trace = None if self.is_spent else self.steps.ready(function)
        if trace is None and self.data.renews:
            self.steps.rewind()
            trace = self.steps.ready(function)
        self.is_spent = trace is None
        return trace

    def __next__(self) -> NoReturn:
        raise SparkTFError(
            "make_train_function or make_test_function is overridden, and takes the batches "
            "itself. A runner has its own, so override train_step or test_step."
        )

    get_next = get_next_as_optional = __next__

    def ids(self) -> ModelIds:
        return self._ids

    @functools.cached_property
    def _ids(self) -> ModelIds:
        call = self.call
        return _table_ids.ids_of_model(
            call.keras, call.model, self.steps.traced(), self.data.dataset
        )


class Call:
    def __init__(self, keras: KerasFlavour, model: Model, options: LoopOptions) -> None:
        self.keras, self.model, self.options, self.workers = keras, model, options, all_workers()
        self.peers = Peers(
            self.workers.count,
            self.workers.index,
            lambda value: from_each(self.workers, value, "a checkpoint"),
        )
        self.feeds: list[Feed] = []
        self.callback: object = None  # ours
        self._latest: dict[str, Feed] = {}  # by mode
        self._equal: dict[int, tf.Variable] = {}
        self._counts_steps = self._is_resumed = False

    def begin(self, given: dict[str, Any]) -> None:
        """Change the arguments with which Keras's method is about to be called."""
        self.described = []
        if self.workers.count > 1 or self.options.checkpoints is not None:
            self.described = model_settings(self.keras, self.model)
            require_same(self.workers, [(fact.subject, fact.value) for fact in self.described])
        self.callbacks = Callbacks(self.keras, self.workers, given["callbacks"])
        self._counts_steps = bool(self.callbacks.of_kind(self.keras.api.callbacks.TensorBoard))
        self.callback = self.keras.api.callbacks.LambdaCallback(**self._hooks())
        given["callbacks"] = [*self.callbacks.chosen, *self._between(), self.callback]
        if not _context.context().is_chief:
            given["verbose"] = 0

    def _between(self) -> list[object]:
        """Callbacks that run after the user's, and before ours."""
        return []

    def _hooks(self) -> dict[str, Callable[..., None]]:
        return {
            "on_test_begin": self._on_test_begin,
            "on_test_batch_begin": functools.partial(self._on_batch_begin, "test"),
            "on_test_batch_end": self._on_test_batch_end,
            "on_test_end": self._on_test_end,
        }

    def supply(self, source: BatchSource) -> None:
        """Keras has made the object from which it takes batches."""
        feed = self.feed(_inputs.of_source(self.keras, self.model, source), "test", source)
        if feed.data.endless and source.limit is None:
            raise ValueError(
                "The dataset repeats for ever, so pass steps (validation_steps in fit)."
            )
        self.start_warm(feed, "test")

    def feed(self, data: InputData, mode: str, source: BatchSource | None = None) -> Feed:
        feed = Feed(self, data, self.options.steps(data, mode == "train"), source)
        self.feeds.append(feed)
        self._latest[mode] = feed
        if source is not None:
            source.supply(feed, feed.steps.length)
        return feed

    def _function(self, mode: str) -> StepFunction:
        getattr(self.model, f"make_{mode}_function")()
        function = getattr(self.model, f"{mode}_function")
        return function if isinstance(function, StepFunction) else next(self._latest[mode])

    def start_warm(self, feed: Feed, mode: str, is_rehearsed: bool = False) -> None:
        start = self.options.warm_start
        if start is not None and start.is_pending(self.model, mode == "train"):
            if not is_rehearsed:
                feed.steps.rehearse(self._function(mode))
            traced, dataset = feed.steps.traced(), feed.data.dataset
            _table_ids.require_ids_in_range(self.keras, self.model, traced, dataset)
            start.apply(self.keras, self.model, self.peers, feed.ids, mode == "train")

    def run(self, function: StepFunction, feed: Feed) -> Logs:
        """One call of the step function, which takes up to `steps_per_execution` steps."""
        steps, mode, logs = feed.steps, function.name, None
        if not tf.executing_eagerly():
            next(feed)
        self._latest[mode], feed.last_taken = feed, 0
        steps.asks_to_stop |= bool(getattr(self.model, _STOP_FLAGS[mode], False))
        with stopwatch.during(Work.ARITHMETIC):
            for _ in range(self.keras.steps_per_execution(self.model) if feed.source else 1):
                if (trace := feed.ready(function)) is None:
                    break
                if trace is not feed.trace:
                    self._meet(feed, trace, mode)
                logs, feed.last_taken = steps.take(), feed.last_taken + 1
        if logs is None and not (feed.taken or self._is_resumed):
            kind = "training" if mode == "train" else "evaluation"
            raise DataError(f"The {kind} data has no batches. Check its filters and batch size.")
        if logs is None:
            raise StopIteration
        feed.taken += feed.last_taken
        if self._counts_steps:
            self.keras.count_step(self.model, mode == "train", feed.taken)
        return logs

    @stopwatch.during(Work.TRACING)
    def _meet(self, feed: Feed, trace: object, mode: str) -> None:
        """Before a step with another trace than the last."""
        keras, model, dataset = self.keras, self.model, feed.data.dataset
        if feed.trace is None and isinstance(trace, Step):
            _table_ids.require_ids_in_range(keras, model, trace.traced, dataset)
            _table_ids.require_unknown_padding(trace.traced, dataset)
        if feed.trace is None and mode == "train":
            _table_ids.note_numberings(keras, model, feed.ids, dataset)
            _table_ids.note_features(model, dataset)
        if isinstance(trace, Step) and self.workers.count > 1:
            used = {id(v.handle): v for v in (*keras.weights(model), *trace.variables)}
            if new := [variable for key, variable in used.items() if key not in self._equal]:
                copy_chiefs_values(self.workers, new)
            self._equal |= used
        feed.trace = trace

    def _anyone(self, flag: object) -> bool:
        return any(self.workers.each(int(bool(flag)), "a decision to stop"))

    def _on_test_begin(self, logs: object = None) -> None:
        stopwatch.switch(Work.CALLBACKS)
        if (feed := self._latest.get("test")) is not None:
            self._begin_epoch(feed, 0)

    def _begin_epoch(self, feed: Feed, done: int) -> None:
        feed.steps.begin_epoch(feed.data.limit and feed.data.limit - done)
        if feed.source is not None and _context.placement.asynchronous_workers:
            feed.source.supply(feed, feed.steps.length)  # it may vary, so Keras must not learn it

    def _on_batch_begin(self, mode: str, batch: int, logs: object = None) -> None:
        if self.callbacks.run_between_batches[mode]:
            answer_remaining_requests()

    def _on_test_batch_end(self, batch: int, logs: object = None) -> None:
        self._stops("test")

    def _on_test_end(self, logs: object = None) -> None:
        if (feed := self._latest.get("test")) is not None:
            feed.steps.end_epoch()
            if feed.source is not None and feed.source.restarts:
                feed.steps.end_pass()

    def _stops(self, mode: str) -> bool:
        """All workers stop after the same step.

        The flag travels with the next step's exchange at no cost. Where a callback may have set it
        just now, the workers exchange it at once, so as to take no more steps than one process.
        """
        steps, own = self._latest[mode].steps, bool(getattr(self.model, _STOP_FLAGS[mode], False))
        if self.workers.count == 1:
            stop = own
        elif self.callbacks.run_between_batches[mode]:
            stop = self._anyone(own)
        else:
            stop, steps.asks_to_stop = steps.anyone_asked_to_stop(), own
        if stop != own:
            setattr(self.model, _STOP_FLAGS[mode], stop)
        if stop:
            steps.end_epoch()
        return stop

    def finish(self) -> None:
        """After Keras's method has returned."""

    def close(self) -> None:
        """However it has ended."""
        while self.feeds:
            self.feeds.pop().steps.close()
        self._latest.clear()
        _context.activity.phase = _context.Phase.LOADING
