"""Tensor ops on data larger than memory, on one machine or a Dask cluster.

>>> factor = oc.save(oc.cholesky(oc.eye(100) + 1), "factor.zarr", memory="64MiB")
>>> round(float(oc.logdet(factor)), 3)
4.615
"""

from outcore import raw_ops
from outcore.api.arrays import clip, concatenate, grad, map_blocks, pairwise, relu, where
from outcore.api.background import Run, submit
from outcore.api.linalg import (
    add_diagonal,
    cho_inverse,
    cho_solve,
    cholesky,
    diagonal,
    logdet,
    matmul,
    solve_triangular,
    sparse_matmul,
    trace,
    tril,
    triu,
)
from outcore.api.quantized import QuantizedTensor, dequantize, quantize, quantized_mul, requantize
from outcore.api.running import Plan, compute, plan, save
from outcore.api.segments import (
    segment_cumprod,
    segment_cumsum,
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_sum,
    unsorted_segment_prod,
    unsorted_segment_sum,
)
from outcore.api.sources import asarray, eye, immutable_const, open
from outcore.api.tensor import Tensor
from outcore.base.errors import (
    BudgetError,
    ClusterError,
    InputChangedError,
    IntegrityError,
    JobStoppedError,
    OutcoreError,
    OutputExistsError,
)
from outcore.base.version import __version__

__all__ = [
    "BudgetError",
    "ClusterError",
    "InputChangedError",
    "IntegrityError",
    "JobStoppedError",
    "OutcoreError",
    "OutputExistsError",
    "Plan",
    "QuantizedTensor",
    "Run",
    "Tensor",
    "__version__",
    "add_diagonal",
    "asarray",
    "cho_inverse",
    "cho_solve",
    "cholesky",
    "clip",
    "compute",
    "concatenate",
    "dequantize",
    "diagonal",
    "eye",
    "grad",
    "immutable_const",
    "logdet",
    "map_blocks",
    "matmul",
    "open",
    "pairwise",
    "plan",
    "quantize",
    "quantized_mul",
    "raw_ops",
    "relu",
    "requantize",
    "save",
    "segment_cumprod",
    "segment_cumsum",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "solve_triangular",
    "sparse_matmul",
    "submit",
    "trace",
    "tril",
    "triu",
    "unsorted_segment_prod",
    "unsorted_segment_sum",
    "where",
]
