"""Child process: starting a run from the weights and the optimizer's state of another."""

from __future__ import annotations

import collections
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparktf._checkpoints import _files, _numberings, _variables
from sparktf._checkpoints._files import Array, Unreadable
from sparktf._checkpoints._model_spec import ModelSpec, Weight
from sparktf._checkpoints._numberings import Ids, ModelIds, WeightIds, saved_numberings
from sparktf._checkpoints._writing import Peers
from sparktf._compat._flavour import KerasFlavour, Model
from sparktf.errors import SparkTFError

_Facts = Mapping[str, Any]


@dataclass(frozen=True)
class _Pair:
    old: Weight
    new: Weight
    moved: NDArray[np.int64] | None = None  # each old row's new place, unless it stays


class WarmStart:
    """The first model that a run trains or evaluates gets the weights, once."""

    def __init__(self, url: str, entry: _files.Entry) -> None:
        self._url, self._entry, self._where = url, entry, f"{url}/{entry.name}"
        self._model: Callable[[], Model | None] | None = None
        self._pairs: list[_Pair] | None = []  # None once the optimizer has its state

    @property
    def is_used(self) -> bool:
        return self._model is not None

    @property
    def identity(self) -> str:
        return f"{self._entry.name} of the run {_files.run_id(self._url, self._entry)}"

    def is_pending(self, model: Model, training: bool) -> bool:
        needs_state = training and self._pairs is not None
        return self._model is None or (needs_state and self._model() is model)

    def apply(
        self,
        keras: KerasFlavour,
        model: Model,
        peers: Peers,
        ids: Callable[[], ModelIds],
        training: bool,
    ) -> None:
        needs_state = training and self._pairs is not None
        lines: list[str] = []

        def load() -> None:
            facts, arrays = _files.read(self._url, self._entry)
            if self._model is None:
                lines.extend(self._load_weights(keras, model, ids(), facts, arrays))
                self._model = weakref.ref(model)
            if needs_state:
                lines.append(self._load_state(keras, model, facts, arrays))
                self._pairs = None

        try:
            peers.together(load)
        except Unreadable as error:
            raise _files.cannot_use(error) from None
        if peers.index == 0:
            print(
                "\n  ".join([f"sparktf: Warm start from {self._where}:", *lines]), file=sys.stderr
            )

    def _load_weights(
        self,
        keras: KerasFlavour,
        model: Model,
        ids: ModelIds,
        facts: _Facts,
        arrays: Mapping[str, Array],
    ) -> list[str]:
        variables = _variables.numeric_variables(keras.weights(model))
        saved, spec = ModelSpec.stored(facts, arrays), ModelSpec.of(keras, model, ids)
        if not facts.get("weights") and saved.weights:
            if (saved.layers, len(saved.weights)) != (spec.layers, len(spec.weights)):
                raise self._unrelated("its layers differ, and format 1 has no names to match by")
            saved = saved.named_like(spec)
        old, new = saved.weights, spec.weights
        pairs, facts = self._matched(old, new), {**facts, **saved.to_manifest()}
        changed = {p.new.at: ids.changed(variables[p.new.at], facts, p.old.at) for p in pairs}
        pairs = [
            self._with_rows(pair, ids.of(variables[pair.new.at]), not changed[pair.new.at])
            if pair.new.is_table
            else pair
            for pair in pairs
        ]
        mapped = {one for pair in pairs if pair.moved is not None for one in changed[pair.new.at]}
        for pair in pairs:
            if not pair.new.is_table and not mapped.issuperset(changed[pair.new.at]):
                raise self._cannot_start(pair, "it is indexed by ids that may be renumbered")
        # What else has a place for each id of a mapped table, such as a softmax, is left fresh.
        self._pairs = pairs = [p for p in pairs if p.new.is_table or not changed[p.new.at]]
        for pair in pairs:
            _variables.load(variables[pair.new.at], arrays[f"weights/{pair.old.at}"], pair.moved)
        _variables.refresh(keras, model)
        return _report(pairs, old, new)

    def _matched(self, old: Sequence[Weight], new: Sequence[Weight]) -> list[_Pair]:
        """By the layer's name where the user gave one, and else by kind and shape, in order."""
        names = [{w.facts["layer"] for w in side if w.facts["is_named"]} for side in (old, new)]

        def by_kind(weights: Sequence[Weight]) -> dict[Hashable, list[Weight]]:
            found: dict[Hashable, list[Weight]] = {}
            for weight in weights:
                facts = weight.facts
                name = facts["layer"] if facts["is_named"] else None
                key = name, facts["kind"], facts["place"], weight.is_table, weight.form
                found.setdefault(key, []).append(weight)
            return found

        pairs: list[_Pair] = []
        before = by_kind(old)
        for key, now in by_kind(new).items():
            if len(then := before.get(key, [])) == len(now):
                pairs += map(_Pair, then, now)
            elif then and now[0].is_table:
                raise SparkTFError(
                    f"{self._where} has {len(then)} tables like {now[0]}, and this model has "
                    f"{len(now)}, so it is not known which is which.\n"
                    "Give each Embedding a name of its own, the same in both runs."
                )

        def size(weights: Sequence[Weight]) -> int:
            return sum(math.prod(weight.shape) for weight in weights)

        matched = [pair.old for pair in pairs]
        named = [weight for weight in matched if weight.facts["layer"] in names[0] & names[1]]
        if 2 * size(matched if 2 * len(matched) > len(old) else named) <= size(old):
            left = max(
                (w for w in old if w not in matched), key=lambda w: math.prod(w.shape), default=None
            )
            raise self._unrelated(
                f"{len(matched)} of its {len(old)} weights fit this model"
                + (f", and {left} {left.shape} does not" if left else "")
            )
        return sorted(pairs, key=lambda pair: pair.new.at)

    def _unrelated(self, reason: str) -> SparkTFError:
        return SparkTFError(
            f"warm_start names an unrelated model's checkpoint, {self._where}: {reason}.\n"
            "Name this model's checkpoint_dir, and give layers the same names in both runs."
        )

    def _with_rows(self, pair: _Pair, table: WeightIds, is_kept: bool) -> _Pair:
        saved, before, now = pair.old.facts["table"], pair.old.shape[0], pair.new.shape[0]
        is_same = is_kept and saved["lookup"] in (None, table.facts()["lookup"]) and before == now
        if saved["lookup"] and table.lookup is not None and not is_same:
            ids = Ids.load(self._url, saved["lookup"])
            if is_kept and before == ids.size <= now:
                return pair
            moved = _numberings.moved_rows(ids, table.lookup, before)
            if moved is not None and moved.max() < now:
                return _Pair(pair.old, pair.new, moved)
            reason = "the two vocabularies share no id, or do not give each id a row of its own"
        elif is_same or (is_kept and before <= now and not table.is_computed):
            return pair
        elif is_kept:
            how = (
                "the model computes its ids, as by hashing"
                if table.is_computed
                else "it has shrunk"
            )
            reason = f"it had {before:,} rows and has {now:,}, and {how}"
        elif saved_numberings(pair.old.facts) and table.facts()["numberings"]:
            reason = "its vocabulary was renumbered"
        else:
            reason = "only one of the two runs knows its vocabulary, which may be renumbered"
        raise self._cannot_start(pair, reason)

    def _cannot_start(self, pair: _Pair, reason: str) -> SparkTFError:
        kind = "table" if pair.new.is_table else "weight"
        return SparkTFError(
            f"The {kind} {pair.new} cannot start from {self._where}: {reason}.\n"
            "Grow the earlier run's vocabulary with extend(), and apply it as that run did. With "
            "vocabulary.layer() in both models, a table's rows are also matched by id. To start "
            f"the {kind} anew, give its layer another name."
        )

    def _load_state(
        self, keras: KerasFlavour, model: Model, facts: _Facts, arrays: Mapping[str, Array]
    ) -> str:
        saved, spec = ModelSpec.stored(facts, arrays), ModelSpec.of(keras, model)
        if (kind := spec.optimizer) != saved.optimizer:
            had = f"that run had the optimizer {saved.optimizer}"
            return f"left fresh: the state of {kind}, since {had}"
        variables = _variables.numeric_variables(keras.other_state(model))
        pairs = {pair.new.at: pair for pair in self._pairs or ()}
        is_as_long = len(_files.section(arrays, "other")) == len(spec.state)
        old = _by_owner(saved.state or (spec.state if is_as_long else []))
        loaded = 0
        for key, places in _by_owner(spec.state).items():
            pair = pairs.get(key) if isinstance(key, int) else None
            is_setting = isinstance(key, str) and ("learning_rate" in key or "seed" in key)
            before = old.get(pair.old.at if pair else key, [])
            if is_setting or (isinstance(key, int) and not pair) or len(before) != len(places):
                continue
            for then, now in zip(before, places, strict=True):
                array, shape = arrays[f"other/{then}"], tuple(variables[now].shape)
                moved = pair.moved if pair else None
                is_alike = pair and (array.shape, shape) == (pair.old.shape, pair.new.shape)
                if is_alike or (array.shape == shape and moved is None):
                    _variables.load(variables[now], array, moved)
                    loaded += 1
        return f"loaded: {loaded} variables of the state of {kind}, for those weights"


def _by_owner(described: Sequence[_Facts]) -> dict[int | str, list[int]]:
    found = collections.defaultdict(list)
    for at, facts in enumerate(described):
        found[facts["name"] if facts["owner"] is None else facts["owner"]].append(at)
    return found


def _report(pairs: Sequence[_Pair], old: Sequence[Weight], new: Sequence[Weight]) -> list[str]:
    same = [str(p.new) for p in pairs if p.moved is None and p.old.shape == p.new.shape]
    lines = [f"loaded: {', '.join(same) or 'nothing as it was'}"]
    for pair in pairs:
        if pair.moved is not None:
            kept, rows = int((pair.moved >= 0).sum()), pair.new.shape[0]
            lines.append(
                f"mapped by id: {pair.new}, with {kept:,} rows kept and {rows - kept:,} fresh"
            )
        elif pair.old.shape != pair.new.shape:
            lines.append(
                f"grew: {pair.new}, from {pair.old.shape[0]:,} to {pair.new.shape[0]:,} rows"
            )
    fresh = [str(w) for w in new if all(w is not pair.new for pair in pairs)]
    unused = [str(w) for w in old if all(w is not pair.old for pair in pairs)]
    lines.append(f"left fresh: {', '.join(fresh) or 'no weight'}")
    return [*lines, f"not used: {', '.join(unused)}"] if unused else lines
