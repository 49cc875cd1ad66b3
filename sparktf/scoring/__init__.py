"""A model's outputs as DataFrame columns, and its files for a server."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from sparktf.scoring._export import export, load_model, save_model
    from sparktf.scoring._pandas_udf import predict_udf
    from sparktf.scoring._score import score
else:  # one thread may import a package inside this one while another imports this
    __getattr__, __dir__, _ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "_export": ["export", "load_model", "save_model"],
            "_pandas_udf": ["predict_udf"],
            "_score": ["score"],
        },
    )

__all__ = ["export", "load_model", "predict_udf", "save_model", "score"]
