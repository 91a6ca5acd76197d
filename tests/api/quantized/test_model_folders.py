"""`outcore quantize` from a model's folder to a folder, and where it leaves no bare file."""

import json
import re
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import outcore as oc
from helpers import random
from outcore.cli import main
from outcore.storage.formats.weights.compressed_tensors import MODEL_TYPES

CONFIG = {"model_type": "llama", "tie_word_embeddings": True}
LINEAR = [f"model.layers.{n}.{own}" for n in (1, 11) for own in ("self_attn.q_proj", "mlp.up_proj")]
OTHER = "model.embed_tokens", "model.layers.1.mlp.gate", "model.layers.1.conv", "score"
COPIED = "tokenizer.json", "LICENSE", "1_Pooling/config.json"


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """A sharded model in the folder `m`."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    made = {f"{name}.weight": random(rng, (6, 8), "float16") for name in (*LINEAR, *OTHER)}
    for name in *COPIED, "pytorch_model.bin", ".env", "onnx/model.onnx":
        Path("m", name).parent.mkdir(exist_ok=True)
        Path("m", name).write_text(name)
    shards = {name: f"model-0000{at % 2}-of-00002.safetensors" for at, name in enumerate(made)}
    for shard in set(shards.values()):
        save_file({name: made[name] for name in made if shards[name] == shard}, f"m/{shard}")
    Path("m/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    Path("m/config.json").write_text(json.dumps(CONFIG))
    return made


def quantize(*arguments, refusal=None):
    result = CliRunner().invoke(main, ["quantize", *arguments, "-q"], catch_exceptions=False)
    assert bool(result.exit_code) == bool(refusal), result.output
    assert re.search(refusal or "", " ".join(result.output.split()))


def read_files(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("flags", "coded", "scales"),
    [
        ((), LINEAR, {"strategy": "channel"}),
        (("--block-size", "4", "--keep", "*.11.*"), LINEAR[:2], {"group_size": 4}),
    ],
)
def test_the_configuration_names_just_the_layers_that_hold_codes(flags, coded, scales, weights):
    before = read_files("m")
    quantize("m", "-o", "q", *flags)
    files, stored = read_files("q"), load_file("q/model.safetensors")
    assert read_files("m") == before
    assert set(files) == {"config.json", "model.safetensors", *COPIED}
    assert all(files[name] == before[name] for name in COPIED)
    config = json.loads(files["config.json"])
    (group,) = config.pop("quantization_config")["config_groups"].values()
    assert config == CONFIG
    assert scales.items() <= group["weights"].items()
    assert set(stored) == {*weights, *(f"{layer}.weight_scale" for layer in coded)}
    for layer in *LINEAR, *OTHER:
        is_named = any(re.match(target.removeprefix("re:"), layer) for target in group["targets"])
        assert is_named == (layer in coded)
        name = f"{layer}.weight"
        if is_named:
            values = oc.dequantize(oc.open("q/model.safetensors", name)).compute()
            np.testing.assert_allclose(values, weights[name], atol=0.02)
        else:
            np.testing.assert_array_equal(stored[name], weights[name], strict=True)


def test_a_folder_appears_when_it_is_complete_and_resumes_until_then(weights, tasks, monkeypatch):
    flags = "--threads", "1"
    quantize("m", "-o", "whole", *flags)
    total, tasks.limit = tasks.made, tasks.made + 3
    quantize("m", "-o", "q", *flags, refusal="stopped")
    assert not Path("q").exists()
    tasks.limit = None
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", lambda *_: open("missing"))  # noqa: SIM115
        quantize("m", "-o", "q", *flags, refusal="missing")
    assert not Path("q").exists()
    quantize("m", "-o", "q", *flags)
    assert tasks.made == 2 * total
    assert read_files("q") == read_files("whole")
    assert sorted(path.name for path in Path().iterdir()) == ["m", "q", "whole"]


def test_a_folder_is_replaced_only_when_asked_and_if_nothing_else_is_lost(weights):
    quantize("m", "-o", "q")
    Path("m/tokenizer.json").write_text("another")
    quantize("m", "-o", "q", refusal="--overwrite")
    quantize("m", "-o", "q", "--overwrite")
    assert Path("q/tokenizer.json").read_text() == "another"
    shutil.copytree("m", "copy")
    quantize("m", "-o", "copy", "--overwrite", refusal="also holds .env.*another path")
    assert read_files("copy") == read_files("m")
    for name in ".env", "pytorch_model.bin", "onnx/model.onnx":
        Path("copy", name).unlink()
    quantize("m", "-o", "copy", "--overwrite")
    assert read_files("copy") == read_files("q")


def test_the_folder_may_be_on_a_server(weights, tmp_path):
    url = f"memory://{tmp_path.name}/m"
    for name, content in read_files("m").items():
        fsspec.filesystem("memory").pipe_file(f"{url}/{name}", content)
    quantize(url, "-o", "remote")
    quantize("m", "-o", "local")
    assert read_files("remote") == read_files("local")


def test_the_input_is_never_replaced(weights):
    before = read_files("m")
    Path("link").symlink_to("m")
    Path("links").mkdir()
    for path in Path("m").iterdir():
        Path("links", path.name).symlink_to(path.resolve())
    for model, output in ("m", "m"), ("m", "m/"), ("m", "."), ("m", "link"), ("links", "m"):
        quantize(model, "-o", output, "--overwrite", refusal="the model itself")
    assert read_files("m") == before


@pytest.mark.parametrize(
    ("config", "flags", "refusal"),
    [
        ({"model_type": "gpt2"}, (), "'gpt2'.*give .*m/model.safetensors.index.json"),
        ({"model_type": "mixtral"}, (), "'mixtral'"),
        ({"quantization_config": {"quant_method": "awq"}}, (), "quantized already"),
        ({"transformers_weights": "other.safetensors"}, (), "has no other.safetensors"),
        ({}, ("--axis", "-1"), "leave out --axis"),
        ({}, ("--block-size", "3"), "--block-size that divides 8"),
        ({}, ("--keep", "*proj*"), "nothing to quantize"),
        ({}, ("-o", "q.safetensors"), "path of a folder"),
    ],
)
def test_what_transformers_would_misread_is_refused(config, flags, refusal, weights):
    Path("m/config.json").write_text(json.dumps(CONFIG | config))
    quantize("m", "-o", "q", *flags, refusal=refusal)
    assert [path.name for path in Path().iterdir()] == ["m"]
    quantize("m/model.safetensors.index.json", "-o", "model-int8.safetensors")


def test_a_folder_needs_a_configuration_and_no_adapter(weights):
    Path("m/adapter_config.json").write_text("{}")
    quantize("m", "-o", "q", refusal="remove adapter_config.json")
    Path("m/adapter_config.json").unlink()
    quantize("m", "-o", "q")
    Path("m/config.json").unlink()
    quantize("m", "-o", "r", refusal="has no config.json")
    quantize("absent", "-o", "r", refusal="not a folder")


@pytest.mark.parametrize(
    "output",
    [
        *("copy/model.safetensors", "copy/int8.safetensors", "new/model.safetensors"),
        *("model-00001-of-00002.safetensors", "diffusion_pytorch_model.fp16.safetensors"),
    ],
)
def test_no_bare_file_is_left_where_it_would_be_loaded_as_floats(output, weights):
    shutil.copytree("m", "copy")
    index = "m/model.safetensors.index.json"
    quantize(index, "-o", output, "--overwrite", refusal="codes.*MODEL_FOLDER -o NEW_FOLDER")
    assert not Path(output).exists()


def test_the_manual_lists_the_types_of_model():
    manual = (Path(__file__).parents[3] / "docs" / "weights.md").read_text(encoding="utf-8")
    table = manual.partition("| Models | `model_type` |")[2].partition("\n\n")[0]
    assert re.findall("`(.+?)`", table) == list(MODEL_TYPES)
