"""Child process: making the workers' variables equal, and noticing when they no longer are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from sparktf._checkpoints._variables import digest_of_variable
from sparktf._train_state import note_state, shards_of, state_of
from sparktf._training.workers._workers import Workers, require_same
from sparktf.errors import SparkTFError

_ROUNDING = 1e-5  # of a variable's largest entry, for processors of different kinds


def _replicated(variables: Iterable[tf.Variable]) -> list[tf.Variable]:
    """Those of which every worker holds the same value."""
    return [v for v in variables if not shards_of(v) and not state_of(v).is_replicas_own]


def _differing(workers: Workers, variables: Sequence[tf.Variable]) -> list[tuple[tf.Variable, int]]:
    """Each with a rank that has another value than rank 0."""
    shapes = [(f"the shape of {_name(v)!r}", f"{v.shape} of {v.dtype.name}") for v in variables]
    require_same(workers, shapes)
    own = np.array(list(map(digest_of_variable, variables)), np.uint64)
    found = workers.all_gather(own, "a digest of the weights")
    differs = found != found[0]
    for variable, digest, is_other in zip(variables, own, differs.any(0), strict=True):
        if not is_other:
            note_state(variable, agreed_digest=int(digest))
    return [(v, int(at.argmax())) for v, at in zip(variables, differs.T, strict=True) if at.any()]


def _chiefs(workers: Workers, variable: tf.Variable) -> tf.Tensor:
    own = b"" if workers.index else tf.io.serialize_tensor(variable.read_value()).numpy()
    return tf.io.parse_tensor(workers.broadcast(own, "rank 0's weights"), variable.dtype)


def copy_chiefs_values(workers: Workers, variables: Iterable[tf.Variable]) -> None:
    """Ranks differ where, say, only the chief loaded a file. They must not train like that."""
    if workers.count > 1:
        for variable, _ in _differing(workers, _replicated(variables)):
            variable.assign(_chiefs(workers, variable))
            note_state(variable, agreed_digest=digest_of_variable(variable))


def require_no_drift(
    workers: Workers, variables: Iterable[tf.Variable], when: str, is_final: bool = False
) -> None:
    """Where they differ by rounding alone, all take rank 0's value.

    Nothing is trained after a final check, so rank 0 alone may have changed a variable by then.
    """
    for variable, rank in _differing(workers, _replicated(variables)) if workers.count > 1 else ():
        is_as_agreed = state_of(variable).agreed_digest == digest_of_variable(variable)
        if is_final and all(workers.each(is_as_agreed, "a check of weights")[1:]):
            continue
        chiefs = _chiefs(workers, variable)
        if not all(workers.each(_is_close(variable.read_value(), chiefs), "a check of weights")):
            raise _drifted(_name(variable), rank, when)
        variable.assign(chiefs)


def _drifted(name: str, rank: int, when: str) -> SparkTFError:
    return SparkTFError(
        f"The workers' weights differ {when}: {name!r} has another value on rank {rank} than on "
        "rank 0.\nLikely causes are a callback or other code that changes weights on one rank "
        "alone, and a GradientTape loop over a worker's share of the rows. Change weights on all "
        "ranks alike, and train through fit() or strategy.run()."
    )


def _is_close(own: tf.Tensor, chiefs: tf.Tensor) -> bool:
    if not own.dtype.is_floating or own.shape != chiefs.shape:
        return bool(np.array_equal(own, chiefs))
    one, other = (tf.cast(tensor, tf.float64).numpy() for tensor in (own, chiefs))
    largest = np.abs(np.nan_to_num(other, posinf=0, neginf=0)).max(initial=0)
    return bool(np.allclose(one, other, 0, _ROUNDING * largest, equal_nan=True))


def _name(variable: tf.Variable) -> str:
    return variable.name.partition(":")[0]
