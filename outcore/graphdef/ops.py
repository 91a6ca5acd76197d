"""What each supported op makes of its inputs and attributes."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from outcore import raw_ops
from outcore.api.core.conversion import as_shape
from outcore.api.ops.arrays import clip, relu
from outcore.api.tensor import Tensor
from outcore.base.dtypes import INEXACT, NUMERIC, REAL, as_dtype, check_dtype, widen
from outcore.base.errors import FormatError, InvalidArgumentError, UnsupportedError
from outcore.graph.core.leaves import Constant
from outcore.graphdef import activations
from outcore.graphdef.attributes import Attributes
from outcore.graphdef.constants import decode_tensor
from outcore.scheduling.disks import name_io_errors
from outcore.storage.files.locate import locate
from outcore.storage.files.location import Location
from outcore.storage.formats.numpy.npy import open_flat
from outcore.storage.formats.weights.tensorflow_package import PREFIX, Package


class OpCall(NamedTuple):
    """One node, with its inputs already made."""

    op: str
    inputs: Sequence[Tensor]
    attributes: Attributes
    folder: Location  # This is the folder that holds the graph's file.
    package: Package | None  # This is that file, if it is a memmapped package.


class Op(NamedTuple):
    """How many inputs an op takes, and how its outputs are made."""

    arity: int
    build: Callable[[OpCall], Any]  # It returns a tensor, or a tuple of them.


# Each type attribute states the dtype of the input at this position.
_TYPED_INPUT = {"T": 0, "Ta": 0, "T1": 0, "Tinput": 0, "SrcT": 0}
_TYPED_INPUT |= {"Tb": 1, "T2": 1, "Tindices": 1, "Tshape": 1, "Tnumsegments": 2}
# Each annotation in raw_ops corresponds to a field of AttrValue.
_KINDS = {"bool": "b", "int": "i", "float": "f", "str": "s", "Any": "type"}
_MOST_AXES = 64
_FLOATS = tuple(dtype for dtype in INEXACT if dtype in REAL)
_ELEMENTWISE: dict[str, tuple[Any, Sequence[np.dtype]]] = {
    "Add": (np.add, NUMERIC),
    "AddV2": (np.add, NUMERIC),
    "Sub": (np.subtract, NUMERIC),
    "Mul": (np.multiply, NUMERIC),
    "RealDiv": (np.divide, INEXACT),
    "Maximum": (np.maximum, REAL),
    "Minimum": (np.minimum, REAL),
    "Neg": (np.negative, NUMERIC),
    "Square": (np.square, NUMERIC),
    "Sqrt": (np.sqrt, INEXACT),
    "Exp": (np.exp, INEXACT),
    "Log": (np.log, INEXACT),
    "Tanh": (np.tanh, INEXACT),
    "Relu": (relu, REAL),
    "Abs": (np.absolute, REAL),
    "Pow": (np.power, INEXACT),
    "Rsqrt": (lambda x: 1 / np.sqrt(x), INEXACT),
    "Erf": (special.erf, _FLOATS),
    "Erfc": (special.erfc, _FLOATS),
    "Sigmoid": (special.expit, _FLOATS),
    "Relu6": (lambda x: clip(x, 0, 6), REAL),
    "Elu": (activations.elu, _FLOATS),
    "Selu": (activations.selu, _FLOATS),
    "Softplus": (lambda x: np.logaddexp(x, 0), _FLOATS),
    "Softsign": (lambda x: x / (1 + abs(x)), _FLOATS),
    "Softmax": (activations.softmax, _FLOATS),
    "LogSoftmax": (activations.log_softmax, _FLOATS),
}


def build_outputs(call: OpCall) -> tuple[Tensor, ...]:
    """Check a node's inputs and attributes, and make its outputs."""
    arity, build = OPS[call.op]
    if len(call.inputs) != arity:
        raise FormatError(f"it has {len(call.inputs)} inputs; give it {arity}")
    for name, position in _TYPED_INPUT.items():
        # In QuantizeV2, T is the type of the output.
        if position < arity and (call.op, name) != ("QuantizeV2", "T"):
            _check_type(call, name, position)
    result = build(call)
    call.attributes.check_all_read()
    return result if isinstance(result, tuple) else (result,)


def _check_type(call: OpCall, name: str, position: int) -> None:
    stated, actual = call.attributes.get(name, "type", None), call.inputs[position].dtype
    if stated and as_dtype(stated, call.op) != actual:
        raise UnsupportedError(f"{name} is {stated}, and input {position} is {actual}; cast it")


def _wrap_raw_op(function: Callable[..., Any]) -> Op:
    """The signature has TensorFlow's inputs in order, and its attributes' names and defaults."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "name"]
    inputs = [
        p.name for p in parameters if p.annotation == "TensorLike" or p.name == "num_segments"
    ]

    def build(call: OpCall) -> Any:
        keywords = dict(zip(inputs, call.inputs, strict=True))
        for each in parameters[len(inputs) :]:
            default = () if each.default is each.empty else (each.default,)
            keywords[each.name] = call.attributes.get(each.name, _KINDS[each.annotation], *default)
        return function(**keywords)

    return Op(len(inputs), build)


def _apply_elementwise(function: Any, allowed: Sequence[np.dtype], call: OpCall) -> Tensor:
    first, last = call.inputs[0].dtype, call.inputs[-1].dtype
    check_dtype(call.op, "the input", first, allowed)
    if first != last:
        raise UnsupportedError(f"the inputs are {first} and {last}; cast one of them")
    # An op of several steps rounds only once.
    return function(*(each.astype(widen(first)) for each in call.inputs)).astype(first)


def _add_bias(call: OpCall) -> Tensor:
    (x, bias), layout = call.inputs, call.attributes.get("data_format", "s", "NHWC")
    if layout not in ("NHWC", "NCHW"):
        raise FormatError(f"data_format is {layout!r}; give 'NHWC' or 'NCHW'")
    axis = 1 if layout == "NCHW" else x.ndim - 1
    if x.ndim < 2 or bias.shape != (x.shape[axis],):
        raise InvalidArgumentError(
            f"the shapes are {x.shape} and {bias.shape}; give at least a matrix, and one bias for "
            "each channel"
        )
    aligned = bias.reshape(*bias.shape, *[1] * (x.ndim - 1 - axis))
    return _apply_elementwise(np.add, NUMERIC, call._replace(inputs=(x, aligned)))


def _leaky_relu(call: OpCall) -> Tensor:
    function = partial(activations.leaky_relu, alpha=call.attributes.get("alpha", "f", 0.2))
    return _apply_elementwise(function, _FLOATS, call)


def _reshape(call: OpCall) -> Tensor:
    x, shape = call.inputs
    if shape.ndim > 1 or shape.size > _MOST_AXES:
        raise InvalidArgumentError(
            f"the new shape has the shape {shape.shape}; give a short vector"
        )
    return x.reshape(shape.compute().tolist())


def _cast(call: OpCall) -> Tensor:
    (x,), dtype = call.inputs, as_dtype(call.attributes.get("DstT", "type"), call.op)
    if call.attributes.get("Truncate", "b", False) and not np.can_cast(x.dtype, dtype):
        raise UnsupportedError("Truncate is true, and outcore only rounds to nearest; unset it")
    return (x.real if dtype.kind != "c" else x).astype(dtype)


def _decode_const(call: OpCall) -> Tensor:
    value = decode_tensor(call.attributes.get("value", "tensor"))
    stated = call.attributes.get("dtype", "type", value.dtype)
    if as_dtype(stated, call.op) != value.dtype:
        raise FormatError(f"dtype is {stated}, and the value is {value.dtype}; repair one of them")
    return value


def _open_immutable(call: OpCall) -> Tensor:
    name = call.attributes.get("memory_region_name", "s")
    dtype = as_dtype(call.attributes.get("dtype", "type"), call.op)
    shape = as_shape(call.attributes.get("shape", "shape"), call.op)
    if name.startswith(PREFIX):
        if call.package is None:
            raise UnsupportedError(
                f"{name!r} is not a file's path but a region; import the package that holds it, "
                "or feed this node as an input"
            )
        return Tensor(Constant(call.package.view(name, dtype, shape)))
    if "\0" in name or ("://" in name and not name.startswith("file://")):
        raise UnsupportedError(f"{name!r} is not a file's path; feed this node as an input")
    location = locate(name, None) if "://" in name or os.path.isabs(name) else call.folder / name
    with name_io_errors():
        return Tensor(Constant(open_flat(location, dtype, shape)))


OPS: dict[str, Op] = {
    **{
        name: _wrap_raw_op(getattr(raw_ops, name))
        for name in raw_ops.__all__
        if name != "ImmutableConst"
    },
    **{
        name: Op(getattr(function, "nin", 1), partial(_apply_elementwise, function, allowed))
        for name, (function, allowed) in _ELEMENTWISE.items()
    },
    "BiasAdd": Op(2, _add_bias),
    "LeakyRelu": Op(1, _leaky_relu),
    "Reshape": Op(2, _reshape),
    "Cast": Op(1, _cast),
    "Const": Op(0, _decode_const),
    "Identity": Op(1, lambda call: call.inputs[0]),
    "ImmutableConst": Op(0, _open_immutable),
    "NoOp": Op(0, lambda call: ()),
}
