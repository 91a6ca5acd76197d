from . import raw_ops
from .api.arrays import clip, concatenate, grad, map_blocks, pairwise, relu, where
from .api.background import Run, submit
from .api.compiling import compile
from .api.factor import Factor, cho_factor
from .api.linalg import (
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
from .api.quantized import QuantizedTensor, dequantize, quantize, quantized_mul, requantize
from .api.quantized_matmul import quantized_matmul
from .api.running import Plan, compute, plan, save
from .api.segments import (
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
from .api.sources import asarray, eye, immutable_const, open
from .api.spectra.functions import eigh, svd
from .api.tall import lstsq, qr
from .api.tensor import Tensor
from .base.errors import (
    BudgetError,
    ClusterError,
    InputChangedError,
    IntegrityError,
    JobStoppedError,
    OutcoreError,
    OutcoreWarning,
    OutputExistsError,
)
from .base.version import __version__
from .graphdef.importing import import_graphdef

__all__ = [
    "BudgetError",
    "ClusterError",
    "Factor",
    "InputChangedError",
    "IntegrityError",
    "JobStoppedError",
    "OutcoreError",
    "OutcoreWarning",
    "OutputExistsError",
    "Plan",
    "QuantizedTensor",
    "Run",
    "Tensor",
    "__version__",
    "add_diagonal",
    "asarray",
    "cho_factor",
    "cho_inverse",
    "cho_solve",
    "cholesky",
    "clip",
    "compile",
    "compute",
    "concatenate",
    "dequantize",
    "diagonal",
    "eigh",
    "eye",
    "grad",
    "immutable_const",
    "import_graphdef",
    "logdet",
    "lstsq",
    "map_blocks",
    "matmul",
    "open",
    "pairwise",
    "plan",
    "qr",
    "quantize",
    "quantized_matmul",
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
    "svd",
    "trace",
    "tril",
    "triu",
    "unsorted_segment_prod",
    "unsorted_segment_sum",
    "where",
]
