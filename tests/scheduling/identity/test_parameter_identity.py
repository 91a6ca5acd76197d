"""Each parameter of each op changes the identity of a job, unless it changes no value."""

import copy
import dataclasses
import inspect

import numpy as np
import pytest

import outcore as oc
from cases import CASES
from outcore.base.traversal import ancestors
from outcore.graph.core.node import Leaf, Node, Stage
from outcore.scheduling.identity.identify import identify
from outcore.storage.source import Data

A = np.array([[4.0, 1, 0], [1, 5, 2], [0, 2, 6]], "f4")
B, IDS = A[::-1] / 7, np.array([0, 0, 2])
CODES = np.array([[1, 200, 3]], "u1")


def list_op_classes(kind=Node):
    for each in kind.__subclasses__():
        if each.__module__.startswith("outcore.") and not issubclass(each, Stage):
            yield from [each] * dataclasses.is_dataclass(each)
            yield from list_op_classes(each)


@pytest.fixture(scope="module")
def samples():
    """A node of each class, for each name that its nodes have."""
    rng, x = np.random.default_rng(0), oc.asarray(A)
    tensors = [case.op(*map(oc.asarray, case.inputs(rng, 24))) for case in CASES.values()]
    tensors += [*oc.grad(x[1:].sum(), [x]), oc.eye(3)]
    return {(type(n), n.name): n for n in ancestors([each._node for each in tensors])}.values()


def vary(value):
    """Yield values that each differ from `value` in one place."""
    if isinstance(value, Node | Data):
        other = oc.asarray(np.zeros(7))._node
        yield other if isinstance(value, Node) else other.data
    elif type(value) is tuple:
        yield (*value, 0)
        for at, item in enumerate(value):
            yield from ((*value[:at], other, *value[at + 1 :]) for other in vary(item))
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if is_recorded(field):
                others = vary(getattr(value, field.name))
                yield from (change(value, field.name, other) for other in others)
    elif callable(value):
        yield lambda x: x
    elif isinstance(value, np.dtype):
        yield np.dtype("i2" if value != "i2" else "i4")
    elif isinstance(value, range):
        yield range(value.start, value.stop, value.step * 2)
    elif isinstance(value, float) and value:
        yield -value  # Adding one to a huge number would not change it.
    else:
        yield "other" if value is None or isinstance(value, str) else value + 1 if value else True


def change(original, name, value):
    changed = copy.copy(original)
    vars(changed).pop("inputs", None)
    vars(changed)[name] = value
    return changed


def is_recorded(field):
    return not field.metadata.get("is_check")


def test_no_field_of_any_op_class_is_left_out():
    for kind in (each for each in list_op_classes() if not issubclass(each, Leaf)):
        blank, fields = object.__new__(kind), dataclasses.fields(kind)
        vars(blank).update({field.name: "blank" for field in fields})
        for field in filter(is_recorded, fields):
            assert identify([change(blank, field.name, "other")], ()) != identify([blank], ()), kind


def test_each_field_of_each_node_changes_the_identity(samples):
    for sample in samples:
        before = identify([sample], ())
        assert not before.untracked
        for field in filter(is_recorded, dataclasses.fields(sample)):
            for other in vary(getattr(sample, field.name)):
                after = identify([change(sample, field.name, other)], ())
                assert after != before, (sample, field.name, other)


def test_a_parameter_of_an_unknown_type_is_an_error():
    with pytest.raises(TypeError, match="list has no identity"):
        identify([change(oc.tril(A)._node, "k", [0])], ())


QUANTIZED = oc.QuantizedTensor(CODES, -1, 2)
# The first call of an op takes its required arguments from here, by name.
REQUIRED = {
    **dict.fromkeys(["a", "x", "input", "matrix", "factor", "data"], A),
    **dict.fromkeys(["b", "y", "rhs"], B),
    **dict.fromkeys(["min_range", "min_x", "min_y", "input_min", "requested_output_min"], -1.0),
    **dict.fromkeys(["max_range", "max_x", "max_y", "input_max", "requested_output_max"], 9.0),
    **{"min_a": -1.0, "min_b": -1.0, "max_a": 9.0, "max_b": 9.0},
    **{"ids": IDS, "segment_ids": IDS, "num_segments": 3, "rows": 3, "values": 2.0},
    **{"tensors": [A, B], "k": 2, "condition": A > 1, "T": "quint8", "out_type": "quint8"},
}
SPECIAL = {
    **{name: {"factor": np.tril(A)} for name in ("cho_solve", "cho_inverse", "logdet")},
    "solve_triangular": {"a": np.tril(A)},
    "dequantize": {"x": QUANTIZED},
    "quantized_mul": {"x": QUANTIZED, "y": QUANTIZED},
    "requantize": {"x": QUANTIZED * QUANTIZED, "min_range": -1.0, "max_range": 1.0},
    "quantize": {"min_range": -1.0, "max_range": 9.0},
    "Dequantize": {"input": CODES},
    "QuantizedMul": {"x": CODES, "y": CODES},
    "from_triplets": {"rows": IDS, "columns": IDS[::-1], "values": A[0], "shape": [9, 8]},
    "quantized_matmul": {"a": A, "b": oc.quantize(B, axis=1)},
    "QuantizedAdd": {"x": CODES, "y": CODES},
    "QuantizedMatMul": {"a": CODES, "b": CODES.T},
    "Requantize": {"input": CODES.astype("i4")},
    "RequantizationRange": {"input": CODES.astype("i4")},
}
SETTINGS = [False, True, -2, 4, 2.5, "float16", "qint8", "SCALED", "MIN_FIRST", "HALF_TO_EVEN"]
NOT_OPS = {"compute", "save", "submit", "plan", "open", "import_graphdef", "compile", "grad"}
NOT_OPS |= {"immutable_const", "ImmutableConst", "map_blocks", "pairwise"}
NOT_OPS |= {"svd", "eigh", "group_ids"}  # These run when they are called.
OPS = {
    name: function
    for module in (oc, oc.raw_ops)
    for name in module.__all__
    if inspect.isfunction(function := getattr(module, name)) and name not in NOT_OPS
}


def list_tensors(result):
    tensors = list(result) if isinstance(result, tuple) else [result]
    if isinstance(result, oc.QuantizedTensor):
        return [result.codes, result.min_range, result.max_range]
    return tensors


def as_matrix(result):
    return result.lower if isinstance(result, oc.Factor) else result.todense()


def compute_text(tensors):
    return repr([as_matrix(each).compute().tolist() for each in tensors])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPS)
def test_an_argument_changes_the_identity_or_leaves_the_values_alone(name):
    op, parameters = OPS[name], inspect.signature(OPS[name]).parameters
    known = REQUIRED | SPECIAL.get(name, {})
    required = [key for key, each in parameters.items() if each.default is each.empty]
    arguments = {key: known[key] for key in required if key != "options"} | SPECIAL.get(name, {})
    before = list_tensors(op(**arguments))
    identity, changes = identify([each._node for each in before], ()), 0
    for key in parameters.keys() - {"name", "options"}:
        given = arguments.get(key)
        others = [given[::-1] * 2] if isinstance(given, np.ndarray) else SETTINGS
        others = [given[:, ::-1]] if isinstance(given, oc.Tensor) else others
        for other in [*others, given[::-1] if isinstance(given, list) else given]:
            try:
                after = list_tensors(op(**arguments | {key: other}))
            except (oc.OutcoreError, TypeError, ValueError):
                continue
            if identify([each._node for each in after], ()) != identity:
                changes += 1
            elif other is not given and other != parameters[key].default:
                assert compute_text(after) == compute_text(before), (key, other)
    assert changes
