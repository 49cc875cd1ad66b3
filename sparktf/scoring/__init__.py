"""A model's outputs as DataFrame columns."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from sparktf.scoring._pandas_udf import predict_udf
    from sparktf.scoring._score import score
else:  # one thread may import a package inside this one while another imports this
    __getattr__, __dir__, _ = lazy_loader.attach(
        __name__, submod_attrs={"_pandas_udf": ["predict_udf"], "_score": ["score"]}
    )

__all__ = ["predict_udf", "score"]
