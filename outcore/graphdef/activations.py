"""The activations of neural layers that are no single ufunc, written so that none overflows."""

from __future__ import annotations

import numpy as np

from outcore.api.ops.arrays import where
from outcore.api.tensor import Tensor

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    """Multiply the negative elements by `alpha`."""
    return where(x > 0, x, alpha * x)


def elu(x: Tensor, alpha: float = 1) -> Tensor:
    """Turn each negative element into `alpha * (exp(x) - 1)`."""
    return where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x)


def selu(x: Tensor) -> Tensor:
    """Apply the ELU that keeps a mean of 0 and a variance of 1."""
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


def softmax(x: Tensor) -> Tensor:
    """Turn the logits along the last axis into probabilities."""
    powers = np.exp(_shift_logits(x))
    return powers / powers.sum(-1, keepdims=True)


def log_softmax(x: Tensor) -> Tensor:
    """Return the logarithm of `softmax`."""
    shifted = _shift_logits(x)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _shift_logits(x: Tensor) -> Tensor:
    return x - x.max(-1, keepdims=True)
