"""Record the cases whose ids hold "-weights-". Run it with TensorFlow; it keeps all other cases."""

import itertools
import json
import os
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
MARK = "-weights-"
STORAGE = {"quint8": "uint8", "qint8": "int8", "quint16": "uint16", "qint32": "int32"}


def draw_codes(rng, shape, dtype="quint8"):
    limits = np.iinfo(STORAGE[dtype])
    return rng.integers(limits.min, limits.max, shape, STORAGE[dtype], endpoint=True), dtype


def name_ranges(names, *ranges):
    keys = (f"{end}_{name}" for name in names for end in ("min", "max"))
    return dict(zip(keys, map(np.float32, itertools.chain(*ranges)), strict=True))


def list_axis_cases(rng):
    """Yield the op, its attributes, its inputs and a note."""
    for dtype, mode, shape, axis, more in [
        ("qint8", "SCALED", (9, 20), 0, {"narrow_range": True}),
        ("qint8", "SCALED", (9, 20), 1, {}),
        ("quint8", "SCALED", (3, 8, 5), 1, {}),
        ("quint8", "MIN_COMBINED", (3, 8, 5), 2, {}),
        ("qint8", "MIN_COMBINED", (20,), 0, {}),
        ("quint16", "MIN_COMBINED", (9, 20), 0, {}),
        ("quint8", "MIN_FIRST", (1, 20), 0, {}),
        ("quint8", "MIN_FIRST", (9, 20), 0, {}),
        ("qint8", "SCALED", (9, 20), 2, {}),
    ]:
        count = shape[min(axis, len(shape) - 1)]
        low, high = -rng.random(count) * 3, rng.random(count) * 3
        low[1:4], high[1:4] = [0.5, -1e-4, -127 / 64][: count - 1], [2, 1e-4, 127 / 64][: count - 1]
        ranges, attrs = name_ranges(["range"], (low, high)), {"mode": mode, "axis": axis, **more}
        values = np.float32(rng.integers(-400, 400, shape) / 128)  # Many of these are ties.
        note = f"axis {axis} of {shape}"
        yield "QuantizeV2", attrs | {"T": dtype}, {"input": values, **ranges}, note
        yield "Dequantize", attrs, {"input": draw_codes(rng, shape, dtype), **ranges}, note
    attrs = {"mode": "SCALED", "axis": 1, "T": "qint8", "round_mode": "HALF_TO_EVEN"}
    inputs = {"input": values, **name_ranges(["range"], (low, high))}
    yield "QuantizeV2", attrs | {"ensure_minimum_range": 0.0}, inputs, "no least width"
    yield "QuantizeV2", attrs | {"axis": 0}, inputs, "too many ranges"


def list_pair_cases(rng):
    usual, shifted = ((-1.3, 2.1), (-0.7, 0.7)), ((100, 100.5), (-9, -8.75))
    for left, right, ranges, attrs, note in [
        ((9, 33), (33, 18), usual, {}, "plain"),
        ((33, 9), (18, 33), usual, {"transpose_a": True, "transpose_b": True}, "transposed"),
        ((9, 33), (33, 18), shifted, {}, "zero lies outside the ranges, and sums wrap"),
        ((9, 33), (32, 18), usual, {}, "the inner sizes differ"),
        ((9, 33), (33, 18), ((1, 1), (0, 1)), {}, "an empty range"),
    ]:
        codes = {"a": draw_codes(rng, left), "b": draw_codes(rng, right)}
        yield "QuantizedMatMul", attrs, codes | name_ranges("ab", *ranges), note
    for left, right, ranges in [
        ((16, 17), (16, 17), usual),
        ((16, 17), (17,), shifted),
        ((), (40,), usual),
        ((5, 8), (1,), usual),
        ((1,), (1,), usual),
        ((3,), (4,), usual),
        ((3,), (3,), ((1, 1), (0, 1))),
    ]:
        codes = {"x": draw_codes(rng, left), "y": draw_codes(rng, right)}
        yield "QuantizedAdd", {}, codes | name_ranges("xy", *ranges), f"{left} and {right}"


def run(tf, op, attrs, inputs):
    """Return each output as an array, with the name of its dtype."""
    given = {
        name: tf.bitcast(tf.constant(each[0]), each[1]) if type(each) is tuple else each
        for name, each in inputs.items()
    }
    result = getattr(tf.raw_ops, op)(**given, **attrs)
    return [
        (np.asarray(tf.bitcast(x, STORAGE.get(x.dtype.name, x.dtype.name))), x.dtype.name)
        for x in (result if isinstance(result, tuple) else [result])
    ]


def record(tf):
    cases = [c for c in json.loads((FOLDER / "cases.json").read_text()) if MARK not in c["id"]]
    rng, files = np.random.default_rng(0), {}

    def keep(op, key, value):
        if op not in files:
            old = np.load(path) if (path := FOLDER / f"{op}.npz").exists() else {}
            files[op] = {name: old[name] for name in old if MARK not in name}
        files[op][key], dtype = value if type(value) is tuple else (value, "float32")
        return {"key": key, "dtype": dtype}

    for at, (op, attrs, inputs, note) in enumerate([*list_axis_cases(rng), *list_pair_cases(rng)]):
        name = f"{op}{MARK}{at}"
        case = {"id": name, "kind": "forward", "op": op, "attrs": attrs}
        case["inputs"] = {key: keep(op, f"{name}.{key}", each) for key, each in inputs.items()}
        try:
            outputs = enumerate(run(tf, op, attrs, inputs))
        except tf.errors.OpError:
            case |= {"error": True, "reason": note}
        else:
            case["outputs"] = [keep(op, f"{name}.out{i}", each) for i, each in outputs]
            case |= {"note": note, "tolerance": {"exact": True}}
        cases.append(case)
    for op, arrays in files.items():
        np.savez_compressed(FOLDER / f"{op}.npz", **arrays)
    (FOLDER / "cases.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")


if __name__ == "__main__":
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    import tensorflow

    record(tensorflow)
