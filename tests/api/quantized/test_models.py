"""Models in safetensors files and in TensorFlow's packages, and `outcore quantize`."""

import itertools
import json

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import outcore as oc
from helpers import BFLOAT16, GOLDEN, random
from outcore.cli import main

WEIGHTS = "half", "brain", "conv", "double"


@pytest.fixture
def tensors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    made = {
        "half": random(rng, (9, 1061), "float16") * np.float16([[1e-6], [0], *[[1]] * 7]),
        "brain": random(rng, (11, 37)).astype(BFLOAT16),
        "conv": random(rng, (5, 3, 7), "float32"),
        "double": random(rng, (1, 3)),
        "bias": random(rng, (5,), "float16"),
        "ids": np.arange(6).reshape(2, 3),
        "flag": np.array(True),
        "none": np.zeros((0, 3), "float32"),
    }
    save_file(made, "m.safetensors", {"format": "pt"})
    return made


def run(*arguments):
    result = CliRunner().invoke(main, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def quantize(*flags, source="m.safetensors", output="q.safetensors"):
    return run("quantize", source, "-o", output, "-q", *flags)


def write_shards(tensors, folder):
    shards = {name: f"{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: tensors[n] for n in tensors if shards[n] == shard}, folder / shard)
    (index := folder / "m.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return index


def test_every_tensor_opens_from_a_file_and_through_an_index(tensors, tmp_path):
    for path in "m.safetensors", write_shards(tensors, tmp_path):
        listing = run("info", str(path))
        for name, array in tensors.items():
            np.testing.assert_array_equal(oc.open(path, name).compute(), array, strict=True)
            assert any(line.split()[:2] == [name, array.dtype.name] for line in listing.split("\n"))
        with pytest.raises(oc.OutcoreError, match="such as 'brain'"):
            oc.open(path, "brian")
        with pytest.raises(oc.OutcoreError, match="holds 8 tensors"):
            oc.open(path)


@pytest.mark.parametrize(
    "shards",
    [{"ids": "../m.safetensors"}, {"other": "m.safetensors"}, {"ids": "gone"}, [], {"a": 1}],
)
def test_a_wrong_index_is_refused(shards, tensors, tmp_path):
    (index := tmp_path / "m.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(oc.OutcoreError, match=r"folder|lacks it|does not exist|weight_map"):
        oc.open(index, next(iter(shards), None))


def pack(size=8, length=None, text=None, **changes):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes
    header = (text or '{"a": E}').replace("E", json.dumps(entry)).encode()
    return (length or len(header)).to_bytes(8, "little") + header + bytes(size)


LIES = [
    *(b"", b"version https://git-lfs", pack(length=2**62), pack(length=5), pack(7), pack(9)),
    *(pack(shape=[3]), pack(shape=[-1, -2]), pack(shape=[2**40] * 2), pack(shape=[2.0])),
    *(pack(shape=[2**40], data_offsets=[0, 2**42]), pack(data_offsets=[-4, 4]), pack(dtype=4)),
    *(pack(12, data_offsets=[4, 12]), pack(text='{"a": E, "b": E}'), pack(text='{"a": E, "a": E}')),
    *(pack(text="[" * 10**5), pack(text="[E]"), pack(dtype="F8_E4M3", shape=[8])),
    pack(text='{"a": E, "__metadata__": {"outcore": "{\\"format\\": 2}"}}'),
]


def test_a_header_that_lies_is_refused(tmp_path):
    (path := tmp_path / "a.safetensors").write_bytes(pack())
    assert oc.open(path).shape == (2,)
    for content in LIES:
        path.write_bytes(content)
        with pytest.raises(oc.OutcoreError, match=r"a\.safetensors"):
            oc.open(path, "a")


@pytest.mark.parametrize(("axis", "block"), [(0, None), (-1, None), (-1, 20), (0, 2)])
def test_the_library_reads_a_quantized_model(axis, block, tensors):
    flags = "--axis", str(axis), "--max-tile", "4", *(("--block-size", str(block)) if block else ())
    report, stored = quantize(*flags), load_file("q.safetensors")
    metadata = safe_open("q.safetensors", "np").metadata()
    assert metadata["format"] == "pt"
    assert set(stored) == {*tensors, *(f"{name}_scale" for name in WEIGHTS)}
    for name in tensors.keys() - WEIGHTS:
        np.testing.assert_array_equal(stored[name], tensors[name], strict=True)
    for name in WEIGHTS:
        codes, scales, exact = stored[name], stored[f"{name}_scale"], tensors[name].astype(float)
        if block:
            scales = scales.take(np.arange(codes.shape[axis]) // block, axis)
        expected = oc.quantize(tensors[name], axis=axis, block_size=block, dtype="int8")
        opened = oc.dequantize(oc.open("q.safetensors", name))
        results = oc.compute(expected, oc.dequantize(expected), opened)
        for result, wanted in zip(results, (codes, codes * scales, codes * scales), strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
        noted, errors = json.loads(metadata["outcore"])["tensors"][name], codes * scales - exact
        relative = np.linalg.norm(errors) / np.linalg.norm(exact)
        assert noted["error"] == pytest.approx(relative, rel=1e-3, abs=2e-7)
        assert noted["largest_error"] == pytest.approx(abs(errors).max(), rel=1e-3, abs=2e-7)
        assert f"{noted['error']:.3g}\n" in report
    assert quantize(*flags) == report


def test_a_stopped_job_resumes_with_the_same_bytes(tensors, tmp_path, tasks):
    flags = "--max-tile", "2", "--threads", "1"
    quantize(*flags, output="whole.safetensors")
    total, tasks.limit = tasks.made, tasks.made + 8
    assert (
        CliRunner()
        .invoke(main, ["quantize", "m.safetensors", "-o", "q.safetensors", *flags])
        .exit_code
    )
    assert not (tmp_path / "q.safetensors").exists()
    next(tmp_path.rglob("*.tally")).write_bytes(bytes(28))
    tasks.limit = None
    quantize(*flags)
    assert tasks.made == 2 * total + 1
    assert (tmp_path / "q.safetensors").read_bytes() == (
        tmp_path / "whole.safetensors"
    ).read_bytes()


@pytest.mark.integration
def test_a_sharded_model_is_quantized_on_workers(tensors, tmp_path, client):
    quantize("--keep", "c*", output="whole.safetensors")
    index = str(write_shards(tensors, tmp_path))
    quantize("--keep", "c*", "--scheduler", client.scheduler.address, source=index)
    np.testing.assert_equal(load_file("q.safetensors"), load_file("whole.safetensors"))
    assert load_file("q.safetensors")["conv"].dtype == "float32"


def test_what_cannot_be_quantized_is_refused(tensors, tmp_path):
    def refusal(*flags):
        result = CliRunner().invoke(main, ["quantize", *flags])
        assert result.exit_code
        return result.output

    quantize()
    usual = "m.safetensors", "-o", "r.safetensors"
    assert "quantized already" in refusal("q.safetensors", *usual[1:])
    assert "overwrite" in refusal(*usual[:2], "q.safetensors", "--block-size", "4")
    assert "the model itself" in refusal(*usual[:2], "m.safetensors", "--overwrite")
    assert "matches no tensor" in refusal(*usual, "--keep", "typo")
    faults = [("half", np.inf, "0"), ("brain", np.nan, "0"), ("conv", np.nan, "-1")]
    for name, value, axis in [*faults, ("conv", np.finfo("float32").min, "0")]:
        spoiled = tensors[name].copy()
        spoiled[-1, -1] = value
        save_file({name: spoiled}, "m.safetensors")
        assert f"--keep {name}" in refusal(*usual, "--axis", axis)
    save_file({"a": np.eye(2), "a_scale": np.ones(2)}, "m.safetensors")
    assert "--keep a" in refusal(*usual)
    assert not list(tmp_path.glob("r.*"))


@pytest.mark.parametrize(
    ("codes", "dtype", "scales"),
    [
        ("w", "int8", "w_scale"),
        ("up.weight", "uint8", "up.weight_scale_inv"),
        ("up.qweight", "int32", "up.scales"),
    ],
)
def test_the_scales_of_another_program_are_not_rounded(codes, dtype, scales, tensors):
    made = {codes: np.ones((5, 3), dtype), scales: tensors["conv"], "norm.scale": tensors["conv"]}
    save_file(made, "m.safetensors")
    result = CliRunner().invoke(main, ["quantize", "m.safetensors", "-o", "q.safetensors"])
    assert result.exit_code
    assert f"such as {scales!r}" in result.output
    quantize("--keep", scales)
    stored = load_file("q.safetensors")
    np.testing.assert_array_equal(stored[scales], made[scales])
    assert stored["norm.scale"].dtype == np.int8


def test_a_layer_that_another_program_has_quantized_is_copied_whole(tensors):
    layer = {"up.weight": np.ones((5, 3), "uint32"), "up.scales": tensors["half"]}
    layer |= {"up.biases": tensors["half"]}
    save_file(layer | {"down.weight": tensors["half"]}, "m.safetensors")
    result = CliRunner().invoke(main, ["quantize", "m.safetensors", "-o", "q.safetensors"])
    assert "--keep '*scale*'" in result.output
    quantize("--keep", "*scale*")
    stored = load_file("q.safetensors")
    assert set(stored) == {*layer, "down.weight", "down.weight_scale"}
    for name, array in layer.items():
        np.testing.assert_array_equal(stored[name], array, strict=True)


def test_parts_that_other_hosts_have_made_reach_the_file(tensors, tmp_path, monkeypatch):
    quantize(output="whole.safetensors")
    hosts = itertools.count()
    monkeypatch.setattr("outcore.storage.tiles.flat.name_cache", lambda location: next(hosts))
    quantize()
    np.testing.assert_equal(load_file("q.safetensors"), load_file("whole.safetensors"))


def test_names_may_start_or_end_with_a_slash(tmp_path):
    made = {name: np.array(at) for at, name in enumerate(["/a", "b/", "/c/d/"])}
    save_file(made, path := tmp_path / "m.safetensors")
    assert [int(oc.open(path, name)) for name in made] == [0, 1, 2]


def test_a_package_that_tensorflow_wrote(tmp_path):
    path, weights = GOLDEN / "graphs" / "layer.mmap", np.arange(15, dtype="float32").reshape(3, 5)
    (y,) = oc.import_graphdef(path, {"x": [[1, 2, 3]]}, ["y"])
    np.testing.assert_array_equal(y.compute(), [[1, 2, 3]] @ weights - np.arange(5))
    region = {"dtype": "float32", "memory_region_name": "memmapped_package://weights"}
    opened = oc.raw_ops.ImmutableConst(**region, shape=[3, 5], package=path)
    np.testing.assert_array_equal(opened.compute(), weights)
    (short := tmp_path / "short").write_bytes(path.read_bytes()[:-1])
    for size, package, text in (
        (16, path, "has 60 bytes"),
        (1, None, "package"),
        (1, short, "whole"),
    ):
        with pytest.raises(oc.OutcoreError, match=text):
            oc.raw_ops.ImmutableConst(**region, shape=[size], package=package)
