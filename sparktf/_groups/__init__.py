"""A model for each group of a DataFrame's rows, trained in ordinary Spark tasks."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from sparktf._groups._child import main
    from sparktf._groups._fit_by_group import fit_by_group
else:
    __getattr__, __dir__, _ = lazy_loader.attach(
        __name__, submod_attrs={"_child": ["main"], "_fit_by_group": ["fit_by_group"]}
    )

__all__ = ["fit_by_group", "main"]
