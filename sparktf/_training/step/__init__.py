"""Child process: from the step that one process would run to the step of each replica."""

from sparktf._training.step._components import assemble, component_specs, components_of
from sparktf._training.step._first_rows import rows_of_result
from sparktf._training.step._graph import names_function
from sparktf._training.step._ids import Lookup, TableUse, arguments_returned, lookups_of
from sparktf._training.step._layout import (
    FINGERPRINT,
    FIRST_SIZE,
    LABELS,
    PRESENT,
    ROWS,
    STOP,
    Announcements,
    Columns,
)
from sparktf._training.step._notes import patch_tracing
from sparktf._training.step._options import StepOptions
from sparktf._training.step._program import warn_once
from sparktf._training.step._tracing import Step, step_of, variables_of, with_autograph

__all__ = [
    "FINGERPRINT",
    "FIRST_SIZE",
    "LABELS",
    "PRESENT",
    "ROWS",
    "STOP",
    "Announcements",
    "Columns",
    "Lookup",
    "Step",
    "StepOptions",
    "TableUse",
    "arguments_returned",
    "assemble",
    "component_specs",
    "components_of",
    "lookups_of",
    "names_function",
    "patch_tracing",
    "rows_of_result",
    "step_of",
    "variables_of",
    "warn_once",
    "with_autograph",
]
