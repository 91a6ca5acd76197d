"""Importing TensorFlow's frozen graphs."""

import json
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
from google.protobuf import text_format
from test_golden import assert_matches

import outcore as oc
from helpers import GOLDEN
from outcore.graphdef.schema import graph_class

GRAPHS = GOLDEN / "graphs"
CASES = {case["id"]: case for case in json.loads((GRAPHS / "graphs.json").read_text())}


def node(name, op, *inputs, **attributes):
    fields = [f'input: "{each}"' for each in inputs]
    fields += [f'attr {{ key: "{key}" value {{ {text} }} }}' for key, text in attributes.items()]
    return f'node {{ name: "{name}" op: "{op}" {" ".join(fields)} }}\n'


def shape(*sizes):
    return "{" + " ".join(f"dim {{ size: {size} }}" for size in sizes) + "}"


def const(name, dtype, sizes, values):
    tensor = f"tensor {{ dtype: DT_{dtype} tensor_shape {shape(*sizes)} {values} }}"
    return node(name, "Const", dtype=f"type: DT_{dtype}", value=tensor)


X = node("x", "Placeholder", dtype="type: DT_FLOAT", shape=f"shape {shape(-1, 2)}")
ROW = {"x": np.float32([[1, 4]])}


@pytest.fixture
def imported(tmp_path):
    def load(text, inputs=None, output="y"):
        (tmp_path / "graph.pbtxt").write_text(text)
        return oc.import_graphdef(tmp_path / "graph.pbtxt", inputs or {}, [output])[0]

    return load


def check(case, path, **options):
    with np.load(GRAPHS / case["arrays"]) as arrays:
        inputs = {name: arrays[each["key"]] for name, each in case["inputs"].items()}
        tensors = oc.import_graphdef(path, inputs, [each["tensor"] for each in case["outputs"]])
        for actual, each in zip(oc.compute(*tensors, **options), case["outputs"], strict=True):
            assert_matches(actual, arrays[each["key"]], each["tolerance"])


@pytest.mark.parametrize("max_tile", [None, 7, 16])
@pytest.mark.parametrize("name", CASES)
def test_recorded_graphs(name, max_tile):
    check(CASES[name], GRAPHS / CASES[name]["graph"], max_tile=max_tile)


def test_text_as_windows_saves_it(tmp_path):
    text = (GRAPHS / "ridge_solve.pbtxt").read_text()
    (tmp_path / "GRAPH.PBTXT").write_text(text, "utf-8-sig", newline="\r\n")
    shutil.copy(GRAPHS / "ridge_solve.features.bin", tmp_path)
    check(CASES["ridge_solve"], tmp_path / "GRAPH.PBTXT")


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("FLOAT", "", np.float32([0, 0, 0])),
        ("FLOAT", "float_val: [1.5, -inf]", np.float32([1.5, -np.inf, -np.inf])),
        ("HALF", "half_val: [15360, 49152]", np.float16([1, -2, -2])),
        ("BFLOAT16", "half_val: 16256", np.ones(3, ml_dtypes.bfloat16)),
        ("COMPLEX64", "scomplex_val: [1, 2, 3, 4]", np.complex64([1 + 2j, 3 + 4j, 3 + 4j])),
        ("COMPLEX128", "dcomplex_val: [0, 1]", np.complex128([1j, 1j, 1j])),
        ("QINT8", "int_val: [-128, 0, 127]", np.int8([-128, 0, 127])),
        ("UINT32", "uint32_val: 4294967295", np.uint32([2**32 - 1] * 3)),
        ("UINT64", "uint64_val: 18446744073709551615", np.uint64([2**64 - 1] * 3)),
        ("BOOL", "bool_val: [true, false]", np.array([True, False, False])),
        ("INT16", r'tensor_content: "\001\000\000\001\377\377"', np.int16([1, 256, -1])),
    ],
)
def test_constants(imported, dtype, values, expected):
    assert_matches(imported(const("y", dtype, [3], values)).compute(), expected, {"exact": True})


def test_a_constant_that_claims_a_huge_shape_is_not_allocated(imported):
    filled = imported(const("y", "DOUBLE", [10**7, 10**7], "double_val: 2"))
    assert filled[-1, -2:].compute().tolist() == [2, 2]
    with pytest.raises(oc.BudgetError):
        filled.compute()
    assert imported(const("y", "INT32", [10**7, 10**7], "int_val: [1, 2]")).size == 10**14
    padded = imported(const("y", "INT32", [100, 100], "int_val: [1, 2]")).compute()
    assert padded.ravel().tolist() == [1] + [2] * 9999


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("Square", np.square),
        ("Sqrt", np.sqrt),
        ("Exp", np.exp),
        ("Log", np.log),
        ("Tanh", np.tanh),
        ("Add", lambda x: x + 2),
        ("Maximum", lambda x: np.maximum(x, 2)),
        ("Minimum", lambda x: np.minimum(x, 2)),
    ],
)
def test_elementwise_ops(imported, op, expected):
    operands = ["x"] if isinstance(expected, np.ufunc) else ["x", "two"]
    text = X + const("two", "FLOAT", [], "float_val: 2") + node("y", op, *operands)
    assert_matches(imported(text, ROW).compute(), expected(ROW["x"]), {"rtol": 1e-6})


@pytest.mark.parametrize(("dtype", "expected"), [("FLOAT", [0, 3]), ("BOOL", [False, True])])
def test_a_cast_from_complex_takes_the_real_part(imported, dtype, expected):
    text = const("z", "COMPLEX64", [2], "scomplex_val: [0, 2, 3, 4]")
    text += node("y", "Cast", "z", DstT=f"type: DT_{dtype}")
    assert imported(text).compute().tolist() == expected


def test_a_count_of_segments_from_the_graph(imported):
    text = X + const("ids", "INT32", [1], "int_val: 1") + const("n", "INT32", [], "int_val: 2")
    text += node("y", "UnsortedSegmentSum", "x", "ids", "n", Tnumsegments="type: DT_INT32")
    assert imported(text, {"x": [[1, 4]]}).compute().tolist() == [[0, 0], [1, 4]]


def test_unsupported_ops_are_listed_together_and_only_if_needed(imported):
    text = X + node("a", "Conv2D", "x", strides="list { i: 1 }") + node("b", "MaxPool", "a")
    text += (
        node("y", "Neg", "b") + node("z", "Qr", "x") + const("s", "STRING", [], 'string_val: ""')
    )
    text += 'library { function { signature { name: "f" } } } versions { producer: 1 }'
    with pytest.raises(oc.OutcoreError, match=r"Conv2D \(at 'a'\); MaxPool \(at 'b'\)\. Feed"):
        imported(text)
    assert imported(text, {"b": np.float32(2)}).item() == -2


def test_a_deep_graph(imported):
    chain = "".join(node(f"n{i + 1}", "Neg", f"n{i}") for i in reversed(range(2001)))
    result = imported(chain + node("n0", "Identity", "x") + X, ROW, "n2001")
    assert result.compute().tolist() == [[-1, -4]]


@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        ({}, "y", "need a value for 'x'"),
        ({"x": np.ones((1, 2))}, "y", "node 'x'.*is float64; convert it to float32"),
        ({"x": [[1j, 2]]}, "y", "is complex128"),
        ({"x": np.ones(2, "float32")}, "y", r"has shape \(2,\); give shape \(-1, 2\)"),
        ({"x": np.ones((2, 3), "float32")}, "y", r"has shape \(2, 3\)"),
        (ROW | {"x:0": ROW["x"]}, "y", "given twice"),
        ({"xx": 1}, "y", "an input is 'xx', and the graph has no such node; it has 'x'"),
        (ROW, "z", "an output is 'z'"),
        (ROW, "y:1", "node 'y' has no output 1"),
    ],
)
def test_bad_inputs_and_outputs(imported, inputs, output, message):
    with pytest.raises(oc.OutcoreError, match=message):
        imported(X + node("y", "Neg", "x"), inputs, output)


def region(name):
    fields = {"dtype": "type: DT_FLOAT", "shape": f"shape {shape(1)}"}
    return node("y", "ImmutableConst", memory_region_name=f's: "{name}"', **fields)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (node("y", "Neg", "z") + node("z", "Neg", "y"), "a cycle through"),
        (node("y", "Neg", "gone"), "an input of node 'y' is 'gone'"),
        (node("y", "Neg", "x") * 2, "two nodes named 'y'"),
        (node("y", "Mul", "x"), "has 1 inputs; give it 2"),
        (node("y", "Neg", "x", T="type: DT_DOUBLE"), "T is float64, and input 0 is float32"),
        (node("y", "Mul", "x", "c") + const("c", "DOUBLE", [], ""), "float32 and float64"),
        (node("y", "Cholesky", "x"), r"node 'y' \(Cholesky\).*square"),
        (node("y", "MatMul", "x", "x", transpose_b="b: true", scale="f: 2"), "attribute scale"),
        (node("y", "MatMul", "x", "x", transpose_b='s: "no"'), "transpose_b holds no `b`"),
        (node("y", "Cast", "x"), "DstT is missing"),
        (node("y", "Cast", "x", DstT="type: DT_BFLOAT16", Truncate="b: true"), "Truncate"),
        (const("y", "STRING", [], 'string_val: "a"'), "DT_STRING is not supported"),
        (const("y", "FLOAT", [], "flaot_val: 1"), "line 2:.*flaot_val"),
        (const("y", "FLOAT", [], "double_val: 1"), "put it in float_val"),
        (const("y", "FLOAT", [1], "float_val: [1, 2]"), "2 values for shape"),
        (const("y", "FLOAT", [-1], ""), "give every size"),
        (const("y", "FLOAT", [1] * 100, ""), "100 axes"),
        (const("y", "FLOAT", [0, 2**62], ""), "no array can have"),
        (const("y", "FLOAT", [10**12], 'tensor_content: "abcd"'), "has 4 bytes"),
        (const("y", "UINT8", [], "int_val: 256"), "does not fit uint8"),
        (const("y", "COMPLEX64", [], "scomplex_val: 1"), "pairs"),
        (region("gone.bin"), "gone.bin"),
        (region("memmapped_package://weights"), "not a file's path"),
        (region(r"a\000b"), "not a file's path"),
        (node("y", "Cast", "x", DstT=f"type: {2**70}"), "not a text GraphDef"),
        ("node { name: ", "not a text GraphDef"),
    ],
)
def test_bad_graphs(imported, text, message):
    with pytest.raises(oc.OutcoreError, match=message):
        imported(X + text, ROW)


def test_an_unknown_field_in_a_binary_value_is_refused(tmp_path):
    graph = text_format.Parse(const("y", "FLOAT", [], ""), graph_class()())
    graph.node[0].attr[1].value.tensor.MergeFromString(b"\xf8\x01\x07")
    (tmp_path / "graph.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(oc.OutcoreError, match="TensorProto has field 31"):
        oc.import_graphdef(tmp_path / "graph.pb", {}, ["y"])


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("a.pb", 500, "not a whole binary"), ("a.pb", 0, "no nodes"), ("a.pbtxt", None, "not UTF-8")],
)
def test_files_that_are_not_graphs(tmp_path, name, size, message):
    (tmp_path / name).write_bytes((GRAPHS / "sparse_layer.pb").read_bytes()[:size])
    with pytest.raises(oc.OutcoreError, match=message):
        oc.import_graphdef(tmp_path / name, {}, ["y"])


def test_without_protobuf_the_extra_is_named(imported, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.protobuf.text_format", None)
    with pytest.raises(ImportError, match=r"\[graphdef\]"):
        imported(X)
