"""transformers loads the folders that `outcore quantize` writes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from outcore.cli import main
from outcore.storage.formats.weights.compressed_tensors import MODEL_TYPES

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]


@pytest.fixture
def ask():
    """Runs `transformers_side.py`, in the environment that `make integration` has made for it."""
    if not (python := os.environ.get("OUTCORE_TORCH_PYTHON")):
        pytest.importorskip("compressed_tensors")

    def run(*arguments):
        command = [python or sys.executable, Path(__file__).with_name("transformers_side.py")]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    return run


def quantize(model, output, *flags):
    result = CliRunner().invoke(main, ["quantize", str(model), "-o", str(output), "-q", *flags])
    assert result.exit_code == 0, result.output
    return output


def test_every_type_of_model_keeps_its_weights_and_its_output(ask, tmp_path):
    ask("make", tmp_path, *MODEL_TYPES)
    names = [kind + ending for kind in MODEL_TYPES for ending in ("", "-base")]
    for name in names:
        quantize(tmp_path / name, tmp_path / f"{name}-int8")
    errors = ask("compare", tmp_path, *names)
    assert {name: error for name, error in errors.items() if not 0.001 < error < 0.03} == {}


def test_a_public_model_keeps_its_loss(ask, tmp_path):
    from huggingface_hub import snapshot_download

    files = ["*.json", "merges.txt", "model.safetensors"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    by_row = quantize(model, tmp_path / "by-row", "--memory", "256MiB")
    by_block = quantize(model, tmp_path / "by-block", "--block-size", "64", "--keep", "*.1.*")
    original, *losses = ask("loss", model, by_row, by_block)
    assert 1 < original < 5
    assert losses == pytest.approx([original] * 2, rel=0.02)
    assert (by_row / "model.safetensors").stat().st_size < 170e6
