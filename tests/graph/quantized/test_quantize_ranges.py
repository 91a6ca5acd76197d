"""Quantizing uses all its codes at any scale, and refuses what no code stands for."""

import numpy as np
import pytest

import outcore as oc


@pytest.mark.parametrize("scale", [1e-30, 1e-5, 1e-3, 1, 1e30])
@pytest.mark.parametrize("mode", ["MIN_FIRST", "MIN_COMBINED", "SCALED"])
def test_values_come_back_within_a_step(scale, mode):
    x = scale * np.array([1, 3, 2.2])
    restored = oc.dequantize(oc.quantize(x, mode=mode)).compute()
    np.testing.assert_allclose(restored, x, rtol=0, atol=3 * scale / 255)


@pytest.mark.parametrize("dtype", ["quint8", "qint32"])
def test_zeros_and_subnormal_numbers_come_back_as_good_as_zero(dtype):
    for x in ([0.0, 0.0], np.float32([0.0, 1e-42])):
        assert abs(oc.dequantize(oc.quantize(x, dtype=dtype)).compute()).max() < 1e-9
    zeros = oc.quantize([0.0])
    assert oc.dequantize(zeros * zeros).item() == 0


def test_tensorflows_least_width_is_there_on_request():
    x = np.float32([1e-5, 3e-5])
    theirs = oc.raw_ops.QuantizeV2(
        input=x, min_range=x[0], max_range=x[1], T="quint8", mode="MIN_FIRST"
    )
    ours = oc.quantize(x, ensure_minimum_range=0.01)
    assert ours.compute().tolist() == theirs.output.compute().tolist() == [0, 1]
    with pytest.raises(oc.OutcoreError, match="ensure_minimum_range is -1"):
        oc.quantize(x, ensure_minimum_range=-1)


@pytest.mark.parametrize("bounds", [(), (-1, 1)])
@pytest.mark.parametrize("axis", [None, 0])
def test_nan_is_refused(bounds, axis):
    x = oc.asarray([[1, np.nan]])
    with pytest.raises(oc.OutcoreError, match=r"holds NaN.*oc\.where"):
        oc.quantize(x, *bounds, axis=axis).compute()
    restored = oc.dequantize(oc.quantize(oc.where(np.isnan(x), 0, x), *bounds, axis=axis))
    np.testing.assert_allclose(restored.compute(), [[1, 0]], atol=0.01)


def test_a_product_of_codes_does_not_wrap():
    x = oc.QuantizedTensor(np.uint8([0, 255]), 1000, 1001)
    with pytest.raises(oc.OutcoreError, match="does not fit qint32"):
        (x * x).compute()
    x = oc.quantize(oc.dequantize(x))
    np.testing.assert_allclose(oc.dequantize(x * x).compute(), 1e6, rtol=0.01)


@pytest.mark.parametrize(
    "how", [{}, {"min_range": 0}, {"axis": 0}, {"min_range": 0, "max_range": 3e-150}]
)
def test_a_range_that_float32_would_round_to_zero_is_refused(how):
    x = np.array([[1e-150, 3e-150]])
    with pytest.raises(oc.OutcoreError, match=r"only 3e-150.*multiply"):
        oc.quantize(x, **how).compute()
    assert oc.dequantize(oc.quantize(x * 1e150)).compute().tolist() == [[1, 3]]
