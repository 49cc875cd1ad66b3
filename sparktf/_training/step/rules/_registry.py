"""Child process: the rules that write an op anew, where labels for its axes would not do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from sparktf._training.step._placements import Call, Value

if TYPE_CHECKING:
    from sparktf._training.step._rewriter import Rewriter

#: Gives the op's outputs, or None to leave it to the next rule, and in the end to its axes.
Rule = Callable[["Rewriter", Call], Sequence[Value] | None]
Rules = Mapping[str, Sequence[Rule]]


class Registry(dict[str, list[Rule]]):
    def rule(self, kinds: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for kind in kinds.split():
                self.setdefault(kind, []).append(rule)
            return rule

        return register


def joined(*registries: Rules) -> Rules:
    kinds = {kind for registry in registries for kind in registry}
    return {kind: [r for one in registries for r in one.get(kind, ())] for kind in kinds}
