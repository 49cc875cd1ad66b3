"""Programs that show how `fit` and `evaluate` behave, to compare with the installed Keras's own."""

import inspect
import warnings

from tests.training.cases import X, Y, batches, is_keras3, mlp, train

METHODS = ("fit", "evaluate", "train_on_batch", "test_on_batch", "predict", "predict_on_batch")


def recorder(k, calls, with_steps=True):
    """A callback that notes each hook, with its epoch or step and the names of its logs."""

    def hook(name):
        def note(self, *args, **kwargs):
            given = [*args, *kwargs.values()]
            numbers = [n for n in given if isinstance(n, int) and with_steps]
            logs = sorted(key for logs in given if isinstance(logs, dict) for key in logs)
            calls.append(f"{name} {numbers} {logs}")

        return note

    names = [name for name in dir(k.callbacks.Callback) if name.startswith("on_")]
    return type("Recorder", (k.callbacks.Callback,), {name: hook(name) for name in names})()


def signatures(k, env):
    return [str(inspect.signature(getattr(k.Model, name))) for name in METHODS]


def order_of_callbacks(k, env):
    calls, valid, model = [], batches(X[:20], Y[:20]), mlp(k)
    noted = recorder(k, calls)
    fit = {"validation_data": valid, "validation_freq": 2, "initial_epoch": 1, "epochs": 4}
    train(model, fit={**fit, "callbacks": [noted]}, metrics=["accuracy"])
    calls.append(str(sorted(noted.params.items())))
    model.evaluate(valid, verbose=0, callbacks=[noted])
    model.fit(batches(X, Y).repeat(), steps_per_epoch=2, epochs=2, verbose=0, callbacks=[noted])
    return calls


def order_of_callbacks_with_several_steps_a_call(k, env):
    calls = []
    data = batches(X[:48], Y[:48], size=8)
    train(mlp(k), data, fit={"callbacks": [recorder(k, calls)]}, steps_per_execution=3)
    return calls


def limits_for_debugging(k, env):
    if not is_keras3(k):
        return []
    k.config.set_max_epochs(2), k.config.set_max_steps_per_epoch(2)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit = {"epochs": 5, "validation_data": batches(X, Y)}
            found = train(mlp(k), fit=fit, test=batches(X, Y))
    finally:
        k.config.set_max_epochs(None), k.config.set_max_steps_per_epoch(None)
    said = sorted({str(w.message) for w in caught if "Limiting" in str(w.message)})
    assert len(said) == len(found["history"]["loss"]) == 2
    return {**found, "said": said}


CASES = (
    signatures,
    order_of_callbacks,
    order_of_callbacks_with_several_steps_a_call,
    limits_for_debugging,
)
