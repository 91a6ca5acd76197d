"""Quantizing a model, and products with quantized weights."""

import json
import math
import os
import shutil
from functools import partial

import ml_dtypes
import numpy as np

import outcore as oc
from harness import Target, Workload, workers
from outcore.api.core.options import new_session
from outcore.api.quantized.models import Scheme, quantizing
from workloads.common import nothing_to_prepare, warm_cache

LAYER = (8192, 4096)
MODEL_BYTES = 2**32
WEIGHTS_EDGE = 16_384
CODES_EDGE = 4096


def write_model(dtype, kind, folder):
    size = math.prod(LAYER) * np.dtype(dtype).itemsize
    layers = {
        f"layer{at}": {"dtype": kind, "shape": LAYER, "data_offsets": [at * size, (at + 1) * size]}
        for at in range(MODEL_BYTES // size)
    }
    header, rng = json.dumps(layers).encode().ljust(2**14 - 8), np.random.default_rng(0)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _ in layers:
            (rng.standard_normal(LAYER, "float32") / 50).astype(dtype).tofile(file)


def quantize_model(trial):
    warm_cache(trial.folder)
    with workers() as client:
        for _ in range(3):
            output, session = (
                trial.output(".safetensors"),
                new_session("quantize", {"client": client}),
            )
            with trial:
                quantizing(
                    session, trial.folder / "model.safetensors", output, Scheme(), False
                ).run()
            output.unlink()
    trial.first = trial.times.pop(0)


def copy_model(is_synced, trial):
    """outcore's output is on the disk when it ends, and a plain copy may be only in the cache."""
    warm_cache(trial.folder)
    for _ in range(2):
        output = trial.output(".safetensors")
        with trial:
            shutil.copyfile(trial.folder / "model.safetensors", output)
            if is_synced:
                with open(output, "rb") as file:
                    os.fsync(file)
        output.unlink()


def draw_codes(edge, seed=0):
    return np.random.default_rng(seed).integers(-127, 128, (edge, edge), "int8")


def draw_layer(rows):
    """Return activations, and weights as (outputs, inputs) with a step for each output."""
    rng = np.random.default_rng(1)
    steps = rng.uniform(0.5, 1, WEIGHTS_EDGE).astype("float32")
    return rng.standard_normal((rows, WEIGHTS_EDGE), "float32"), draw_codes(WEIGHTS_EDGE), steps


def attach_steps(codes, steps, axis):
    return oc.QuantizedTensor(codes, -127 * steps, 127 * steps, "SCALED", True, axis=axis)


def layer_by_outcore(rows, is_compiled, trial):
    x, codes, steps = draw_layer(rows)
    layer = partial(oc.quantized_matmul, b=attach_steps(codes, steps, 0).T)
    work = partial(oc.compile(layer, x), x) if is_compiled else lambda: layer(x).compute()
    return trial.repeat(work, 9)


def layer_by_sgemm(rows, trial):
    x, codes, steps = draw_layer(rows)
    weights = codes * steps[:, None]
    return trial.repeat(lambda: x @ weights.T, 9)


def codes_by_outcore(trial):
    a, b = (attach_steps(draw_codes(CODES_EDGE, seed), 1, None) for seed in (0, 1))
    return trial.repeat(lambda: oc.quantized_matmul(a, b).compute())[-64:]


def codes_by_sgemm(trial):
    a, b = (draw_codes(CODES_EDGE, seed).astype("float32") for seed in (0, 1))
    return trial.repeat(lambda: a @ b)[-64:]


def has_vnni():
    from llvmlite.binding import get_host_cpu_features

    return any(get_host_cpu_features().get(name) for name in ("avxvnni", "avx512vnni"))


WORKLOADS = {
    **{
        f"quantize-{np.dtype(dtype).name}": Workload(
            f"Quantize 4 GiB of {np.dtype(dtype).name} weights by channel, on 2 workers of 512 MiB",
            partial(write_model, dtype, kind),
            {
                "outcore": quantize_model,
                "copy": partial(copy_model, False),
                "copy, synced": partial(copy_model, True),
            },
            [Target("copy", 0.5)],
        )
        for dtype, kind in (("float32", "F32"), (ml_dtypes.bfloat16, "BF16"))
    },
    **{
        f"int8-weights-{rows}": Workload(
            f"{rows} float32 rows times int8 weights of 16,384 x 16,384, in memory",
            nothing_to_prepare,
            {
                "outcore": partial(layer_by_outcore, rows, False),
                "outcore, compiled": partial(layer_by_outcore, rows, True),
                "sgemm": partial(layer_by_sgemm, rows),
            },
            [Target("sgemm", 2)],
            tolerance=1e-5,
        )
        for rows in (1, 16)
    },
    "int8-matmul": Workload(
        "int8 times int8, n = 4,096, in memory",
        nothing_to_prepare,
        {"outcore": codes_by_outcore, "sgemm": codes_by_sgemm},
        [Target("sgemm", 2 if has_vnni() else 1)],
        tolerance=1e-6,
    ),
}
