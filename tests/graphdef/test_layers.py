"""The ops that frozen Keras layers are made of."""

import numpy as np
import pytest
from scipy import special
from test_graphdef import const, node

import outcore as oc

X = np.float32([[-200, -1.5, 0, 2], [7, 200, 0.25, -0.5]])
WIDE = X.astype(float)
INPUT = node("x", "Placeholder", dtype="type: DT_FLOAT")
ACTIVATIONS = {
    "Sigmoid": special.expit,
    "Softmax": lambda x: special.softmax(x, -1),
    "LogSoftmax": lambda x: special.log_softmax(x, -1),
    "Relu6": lambda x: x.clip(0, 6),
    "LeakyRelu": lambda x: np.maximum(x, 0.2 * x),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Selu": lambda x: np.where(x > 0, 1.050701 * x, 1.7580993 * np.expm1(x)),
    "Softplus": lambda x: np.log1p(np.exp(x)),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Erf": special.erf,
    "Erfc": special.erfc,
    "Abs": abs,
}


def run(folder, text, x=X):
    (folder / "graph.pbtxt").write_text(INPUT + text)
    (y,) = oc.import_graphdef(folder / "graph.pbtxt", {"x": x}, ["y"])
    result = y.compute(max_tile=3)
    assert result.dtype == np.float32
    return result


@pytest.mark.parametrize("op", ACTIVATIONS)
def test_a_dense_layer(tmp_path, op):
    text = const("w", "FLOAT", [4, 4], f"float_val: {np.eye(4)[::-1].ravel().tolist()}")
    text += const("b", "FLOAT", [4], "float_val: [1, 2, 3, 4]")
    text += node("product", "MatMul", "x", "w", T="type: DT_FLOAT")
    text += node("sum", "BiasAdd", "product", "b", T="type: DT_FLOAT", data_format='s: "NHWC"')
    text += node("y", op, "sum", T="type: DT_FLOAT")
    expected = ACTIVATIONS[op](WIDE[:, ::-1] + [1, 2, 3, 4])
    np.testing.assert_allclose(run(tmp_path, text), expected, rtol=1e-5, atol=1e-30)


def test_a_bias_for_channels_that_come_first(tmp_path):
    text = const("b", "FLOAT", [2], "float_val: [1, 2]")
    text += node("y", "BiasAdd", "x", "b", data_format='s: "NCHW"')
    np.testing.assert_array_equal(run(tmp_path, text, X[None]), [X + np.float32([[1], [2]])])
    with pytest.raises(oc.OutcoreError, match="one bias for each channel"):
        run(tmp_path, text)


def test_flattening_and_normalizing(tmp_path):
    text = const("shape", "INT32", [2], "int_val: [-1, 8]") + const(
        "p", "FLOAT", [], "float_val: 2"
    )
    text += node("flat", "Reshape", "x", "shape", T="type: DT_FLOAT", Tshape="type: DT_INT32")
    text += node("square", "Pow", "flat", "p") + node("y", "Rsqrt", "square")
    np.testing.assert_allclose(run(tmp_path, text, X + 1), 1 / abs(WIDE + 1).reshape(1, 8), 1e-6)
