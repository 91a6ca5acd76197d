"""Functions that are planned once and called many times."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from outcore.api.core.conversion import to_user
from outcore.api.core.options import RunOptions, new_session
from outcore.api.running.calls import nodes_of
from outcore.api.tensor import Tensor
from outcore.base.dtypes import as_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.sparse_arrays import from_user
from outcore.graph.core.leaves import Parameter
from outcore.scheduling.compiling import CompiledRun
from outcore.storage.formats.in_memory.arrays import Argument


def compile(
    fn: Callable[..., Any], *examples: Any, **options: Unpack[RunOptions]
) -> Callable[..., Any]:
    """Plan `fn` once, for small arguments with the shapes and dtypes of `examples`.

    `fn` is called once, with tensors, and returns a tensor or a tuple or list of them. Calling the
    result with new values returns what `compute` would. The options are those of `compute`, except
    that progress is shown only on request. Operands that depend on no argument are computed now.
    Without a cluster they are kept in memory, as far as the budget allows. Each call checks that
    their files, arrays and functions are unchanged, and otherwise computes them again.

    >>> matrix = oc.save(np.array([[2.0, 0.0], [1.0, 1.0]]), "a.zarr")
    >>> product = oc.compile(lambda v: matrix @ v, np.zeros(2))
    >>> product([1.0, 1.0]), product([0.0, 3.0])
    (array([2., 2.]), array([0., 3.]))
    """
    if not callable(fn):
        raise UnsupportedError(f"compile: the first argument is {fn!r}; give a function")
    session = new_session("compile", {"progress": False, **options})
    samples = [_as_array(position, each) for position, each in enumerate(examples)]
    parameters = [
        Parameter(Argument(each.shape, as_dtype(each.dtype, "compile"))) for each in samples
    ]
    traced = fn(*map(Tensor, parameters))
    is_several = isinstance(traced, tuple | list)
    results = traced if is_several else [traced]
    if not results or not all(isinstance(each, Tensor) for each in results):
        raise UnsupportedError(
            f"compile: the function returned {traced!r}; make it return a tensor, or a tuple of "
            "them, and leave out .compute()"
        )
    run = CompiledRun(session, nodes_of("compile", results), parameters)

    def call(*arguments: Any) -> Any:
        if len(arguments) != len(parameters):
            raise InvalidArgumentError(
                f"compile: the function was planned for {len(parameters)} arguments, and got "
                f"{len(arguments)}"
            )
        values = run([_conform(at, each, parameters[at]) for at, each in enumerate(arguments)])
        return tuple(map(to_user, values)) if is_several else to_user(values[0])

    return call


def _as_array(position: int, value: Any) -> np.ndarray:
    if type(value) is not np.ndarray and (
        np.ma.isMaskedArray(value) or from_user(value, "compile") is not None
    ):
        raise UnsupportedError(
            f"compile: argument {position} is a {type(value).__name__}; arguments are plain dense "
            "arrays, so let the function use a sparse matrix from outside"
        )
    return np.asarray(value)


def _conform(position: int, value: Any, parameter: Parameter) -> np.ndarray:
    """Only a cast that loses nothing is made, since the plan is for the example's dtype."""
    array = _as_array(position, value)
    if array.shape != parameter.shape or not np.can_cast(array.dtype, parameter.dtype):
        raise InvalidArgumentError(
            f"compile: argument {position} is {array.dtype.name} of shape {array.shape}, and the "
            f"function was planned for {parameter.dtype.name} of shape {parameter.shape}; convert "
            "it, or compile the function again"
        )
    return array.astype(parameter.dtype, copy=False)
