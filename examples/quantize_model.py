"""Quantize a language model to int8, and report the error of the layer that gives its logits.

    python quantize_model.py [FOLDER] [-o model-int8.safetensors]

FOLDER holds model.safetensors, or a sharded model's index. Without it, distilbert/distilgpt2
(by Hugging Face, Apache 2.0, 353 MB) is downloaded, which needs `pip install huggingface_hub`.
The layer's inputs are random, with unit variance, as after a layer normalization.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import outcore as oc

FILES = "model.safetensors", "model.safetensors.index.json"
# A model with no head of its own uses its token embeddings.
LAYERS = "lm_head.weight", "transformer.wte.weight", "wte.weight", "model.embed_tokens.weight"


def find_model(folder: Path | None) -> Path:
    if folder is None:
        try:
            from huggingface_hub import hf_hub_download
        except ImportError:
            sys.exit("Give a model's folder, or run `pip install huggingface_hub` to download one")
        return Path(hf_hub_download("distilbert/distilgpt2", FILES[0]))
    paths = [folder / name for name in FILES if (folder / name).exists()]
    return paths[0] if paths else sys.exit(f"{folder} has no {' or '.join(FILES)}")


def find_layer(model: Path) -> str:
    for name in LAYERS:
        with suppress(oc.OutcoreError):
            oc.open(model, name)
            return name
    sys.exit(f"{model} has none of {', '.join(LAYERS)}; name its logits layer with --layer")


def measure_error(approximate: oc.Tensor, exact: oc.Tensor) -> oc.Tensor:
    return np.sqrt(((approximate - exact) ** 2).sum() / (exact**2).sum())


def report(model: Path, output: Path, layer: str | None, memory: str) -> None:
    command = [sys.executable, "-m", "outcore", "quantize", model, "-o", output, "--memory", memory]
    if status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        sys.exit(status)
    layer = layer or find_layer(model)
    weights, codes = oc.open(model, layer).astype("float32"), oc.open(output, layer)
    states = np.random.default_rng(0).standard_normal((64, weights.shape[1]), "float32")
    exact, logits = states @ weights.T, oc.quantized_matmul(states, codes.T)
    figures = {
        "relative error of the weights": measure_error(oc.dequantize(codes), weights),
        "relative error of the logits": measure_error(logits, exact),
        "share of rows with the same top token": (logits.argmax(1) == exact.argmax(1)).mean(),
    }
    print(f"size in MiB: {output.stat().st_size / 2**20:.1f}")
    for label, value in oc.compute(figures, memory=memory)[0].items():
        print(f"{label}: {value:.3g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="by default, the result is not kept")
    parser.add_argument("--layer", help="the name of the (tokens, width) matrix that gives logits")
    parser.add_argument("--memory", default="256MiB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        output = arguments.output or Path(scratch, "model-int8.safetensors")
        report(find_model(arguments.folder), output, arguments.layer, arguments.memory)
