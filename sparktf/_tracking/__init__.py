"""MLflow: its state on the driver, the same state in a child, and its stored models.

Nothing here imports MLflow unless the user's program has, or names a model by one of its URIs.
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from sparktf._tracking._models import downloaded_model, is_mlflow_uri
    from sparktf._tracking._runs import MlflowRuns
    from sparktf._tracking._settings import Tracking, driver_tracking
else:  # only some of them may import TensorFlow
    __getattr__, __dir__, _ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "_models": ["downloaded_model", "is_mlflow_uri"],
            "_runs": ["MlflowRuns"],
            "_settings": ["Tracking", "driver_tracking"],
        },
    )

__all__ = ["MlflowRuns", "Tracking", "downloaded_model", "driver_tracking", "is_mlflow_uri"]
