"""Driver: `tune`."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sparktf._checks import whole_number
from sparktf.errors import TrainingError
from sparktf.runner._driver._pool import Pool, Pruned, Stopped
from sparktf.runner._driver._preparation import Payload, check_call, converted
from sparktf.runner._driver._runners import MirroredStrategyRunner
from sparktf.runner._driver._trials import run_trial
from sparktf.runner._protocol._job import Pruning
from sparktf.runner._protocol._stored_result import delivered


def tune(
    fn: Callable[..., Any],
    study: Any,
    n_trials: int,
    runner: MirroredStrategyRunner,
    *,
    slots_per_trial: int = 1,
    monitor: str | bool = True,
    **data: Any,
) -> Any:
    """Add `n_trials` trials to an Optuna study, several at once, and return the study.

    `fn(trial, **data)` runs as in `runner.map`, and returns the objective. A trial that fails is
    marked so in the study, and the others go on.

    Args:
        slots_per_trial: The slots that train each trial's model together.
        monitor: The log of each epoch that the study's pruner judges. By default it is `val_loss`,
            or `loss`; where the study maximizes, a metric such as accuracy. False reports none.
        data: The keywords of every trial. A DataFrame among them is converted once.
    """
    if not hasattr(study, "optimize") or not hasattr(study, "directions"):
        raise TypeError(f"study must be an Optuna study, not {type(study).__name__}.")
    if not isinstance(runner, MirroredStrategyRunner):
        raise TypeError(f"runner must be a MirroredStrategyRunner, not {type(runner).__name__}.")
    count, pruning = whole_number("n_trials", n_trials), _pruning(study, monitor)
    check_call("tune", fn, None, **data)
    with runner._trial_jobs(slots_per_trial) as jobs:
        payload = Payload({"train": (fn, converted(data, jobs.preparation.cleanup))})
        # Optuna's own loop runs in a thread, so that an interrupt reaches the pool first.
        with ThreadPoolExecutor(1) as thread, jobs.pool(payload, count, True, pruning) as pool:
            options = {"n_jobs": pool.at_once, "catch": TrainingError}
            try:
                thread.submit(study.optimize, _objective(pool), count, **options).result()
                pool.require_running()
            except Stopped as stopped:
                raise stopped.args[0] from None
    return study


def _pruning(study: Any, monitor: str | bool) -> Pruning | None:
    if not isinstance(monitor, (str, bool)):
        raise TypeError(f"monitor must be the name of a log, or False, not {monitor!r}.")
    if len(study.directions) > 1 and isinstance(monitor, str):
        raise ValueError("Optuna cannot prune a study of several objectives. Leave out monitor=.")
    if monitor is False or len(study.directions) > 1:
        return None
    return Pruning(None if monitor is True else monitor, study.direction.name == "MAXIMIZE")


def _objective(pool: Pool) -> Callable[[Any], Any]:
    import optuna

    def objective(trial: Any) -> Any:
        def answer(name: str, args: Any = None, kwargs: Any = None) -> Any:
            found = getattr(trial, name)
            return found if args is None else found(*args, **kwargs)

        with tempfile.TemporaryFile() as file:
            try:
                return delivered(run_trial(pool, trial.number, None, file, answer))
            except Pruned as pruned:
                raise optuna.TrialPruned(*pruned.args) from None
            except TrainingError as error:
                trial.set_user_attr("error", str(error))
                raise error.with_traceback(None) from None

    return objective
