"""Quantize memory-mapped weights, scale each column by a quantized gain, and save the product.

    python quantized_weights.py weights.bin --shape 4096 1024 -o scaled.zarr

The file holds bare float32 values, as `ndarray.tofile` writes them.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import outcore as oc


def scale(path: Path, shape: list[int], output: Path) -> None:
    weights = oc.immutable_const(path, "float32", shape)
    gains = np.linspace(0.5, 1.5, shape[-1], dtype="float32")
    saved = oc.save(oc.quantized_mul(oc.quantize(weights), oc.quantize(gains)), output)
    exact = weights * gains
    error = abs(oc.dequantize(saved) - exact).max() / abs(exact).max()
    print(
        f"range of the {saved.dtype} codes: {float(saved.min_range):g} {float(saved.max_range):g}"
    )
    print(f"largest relative error: {float(error):.3g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--shape", type=int, nargs="+")
    parser.add_argument("-o", "--output", type=Path, help="by default, the result is not kept")
    arguments = parser.parse_args()
    if arguments.path and not arguments.shape:
        parser.error("a headerless file needs --shape")
    with tempfile.TemporaryDirectory() as folder:
        path, shape = arguments.path or Path(folder, "weights.bin"), arguments.shape or [2048, 512]
        if arguments.path is None:
            np.random.default_rng(0).standard_normal(shape, "float32").tofile(path)
        scale(path, shape, arguments.output or Path(folder, "scaled.zarr"))
