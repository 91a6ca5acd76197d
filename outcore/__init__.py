"""Tensor ops on data larger than memory, on one machine or a Dask cluster.

>>> factor = oc.save(oc.cholesky(oc.eye(100) + 1), "factor.zarr", memory="64MiB")
>>> round(float(oc.logdet(factor)), 3)
4.615
"""

import lazy_loader

# The names in __init__.pyi load on first use, which keeps the command's start quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
