"""The calls that run tensors, or say what running them would take."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar, Unpack, overload

from outcore.api.core.conversion import TensorLike, as_node, to_user
from outcore.api.core.options import RunOptions, new_session
from outcore.api.factor.factor import Factor
from outcore.api.factor.stores import describe_output, open_factor
from outcore.api.quantized.tensor import QuantizedTensor, with_stored_range
from outcore.api.running.destinations import LABEL_NAMES, describe_destination
from outcore.api.tables.files import reopen_table
from outcore.api.tables.segment_ids import SegmentIds
from outcore.api.tensor import Tensor
from outcore.api.xarray.data_arrays import as_labelled
from outcore.base.errors import InvalidArgumentError
from outcore.display import plan_view
from outcore.graph.core.node import Node
from outcore.graph.gradients.origins import Stored
from outcore.scheduling import computing
from outcore.scheduling.disks import name_io_errors
from outcore.scheduling.jobs.outputs import check_report_outside, output_for
from outcore.scheduling.jobs.save import Notes, Saving
from outcore.scheduling.planning.summary import PlanData
from outcore.scheduling.session import Session
from outcore.storage.files.locate import locate
from outcore.storage.files.location import Location
from outcore.storage.source import Data

_Kind = TypeVar("_Kind", bound=Factor | QuantizedTensor)


@dataclass(frozen=True, repr=False)
class Plan(PlanData):
    """What a run would take. It prints as a table, and shows a diagram in a notebook.

    `peak_memory`, `tasks`, `flops`, `bytes_read`, `bytes_written`, `scratch_bytes`, `requests` and
    `seconds` are for the whole run, and `stages` has the same for each tensor that it makes.

    >>> plan = oc.plan(oc.cholesky(oc.eye(20_000) + 1), memory="512MiB", workers=2)
    >>> plan.peak_memory < 512 * 2**20, plan.stages[-1].name
    (True, 'cholesky')
    """

    def __repr__(self) -> str:
        return plan_view.plan_text(self)

    def _repr_html_(self) -> str:
        return plan_view.plan_html(self)


def nodes_of(op: str, tensors: Sequence[TensorLike]) -> list[Node]:
    """Return the node of each tensor, converting arrays as the op `op` would."""
    return [each._node if isinstance(each, Tensor) else as_node(each, op) for each in tensors]


def compute(*tensors: TensorLike, **options: Unpack[RunOptions]) -> tuple[Any, ...]:
    """Return the tensors' values, from one run in which shared work is done once.

    Every run takes these options, which can also be set under `outcore.*` in Dask's config:

    - `memory`, such as "512MiB": the peak size of each worker or, with no cluster, how far this
      process may grow. By default it comes from the workers' limits, or from the machine.
    - `client`: a `distributed.Client`; by default the current one, and with False none.
    - `scratch`: the folder or URL for intermediates, and `storage_options` for URLs.
    - `progress`: whether to show progress; by default, once a run has taken a moment.
    - `report`: a file to which planned and measured figures are written, as JSON or as .html.
    - `threads`: how many tasks run at once; by default one a core. It is an error on a cluster.
    - `patience`: how long to wait for a cluster that does no work; by default two minutes.
    - `max_tile`, a cap on a tile's edge, and `sparse_kernel`, "compiled" or "pydata".

    Tensors in dicts, lists and tuples are computed in their places, and other items stay as they
    are. To get one array from several tensors, join them with `np.stack` first.

    >>> factor = oc.cholesky([[4.0]])
    >>> oc.compute(factor, factor + 1, memory="64MiB")
    (array([[2.]]), array([[3.]]))
    """
    leaves: list[TensorLike] = []
    places = [_unpack(each, leaves, is_argument=True) for each in tensors]
    values = compute_in(new_session("compute", options), leaves)
    return tuple(rebuild(values) for rebuild in places)


def _unpack(value: Any, leaves: list[Any], is_argument: bool) -> Callable[[Sequence[Any]], Any]:
    """Add the tensors in `value` to `leaves`, and return what puts their values in their places."""
    if isinstance(value, dict):
        named = {name: _unpack(item, leaves, False) for name, item in value.items()}
        return lambda values: {name: rebuild(values) for name, rebuild in named.items()}
    if isinstance(value, list | tuple):
        items = [_unpack(item, leaves, False) for item in value]
        kind = getattr(value, "_make", list if isinstance(value, list) else tuple)
        return lambda values: kind(rebuild(values) for rebuild in items)
    if not is_argument and not isinstance(value, Tensor | Factor):
        return lambda values: value
    leaves.append(value)
    return itemgetter(len(leaves) - 1)


def compute_in(session: Session, tensors: Sequence[TensorLike]) -> tuple[Any, ...]:
    """Do the work of `compute` in a session that the caller has made."""
    return tuple(map(to_user, computing.compute(session, nodes_of("compute", tensors))))


def plan(*tensors: TensorLike, workers: int | None = None, **options: Unpack[RunOptions]) -> Plan:
    """Return the plan for saving the tensors. `compute` needs room for the results besides.

    The arguments are those of `compute`, and describe the run, so not even its `report` is written.
    With `workers`, it is for a cluster that is not there, of that many workers with `threads` each.

    >>> oc.plan(oc.eye(1000) + 1).bytes_written >= 8_000_000
    True
    """
    session = new_session("plan", {**options, "workers": workers}, also=("workers",))
    leaves: list[TensorLike] = []
    for each in tensors:
        _unpack(each, leaves, is_argument=True)
    if not leaves:
        raise InvalidArgumentError("plan: expected at least one tensor")
    return Plan(**vars(computing.plan(session, nodes_of("plan", leaves))))


class SaveOptions(RunOptions, total=False):
    """The keywords of `save`, which says what each means."""

    format: str | None
    key: str | Sequence[str] | None
    dims: Sequence[str] | None
    coords: Any
    attrs: Mapping[str, Any] | None
    obs: Any
    var: Any


@overload
def save(
    tensor: _Kind, path: Any, overwrite: bool = ..., **options: Unpack[SaveOptions]
) -> _Kind: ...
@overload
def save(
    tensor: TensorLike, path: Any, overwrite: bool = ..., **options: Unpack[SaveOptions]
) -> Tensor: ...
def save(
    tensor: TensorLike, path: Any, overwrite: bool = False, **options: Unpack[SaveOptions]
) -> Tensor | Factor:
    """Compute `tensor` into a file, and return it opened. After a crash, the same call resumes.

    The name chooses the format: .npy, .bin (no header), .mtx, .mtx.gz, sparse .npz, or else Zarr.
    The name of any other format, such as .nc, is refused. `format="anndata"` writes AnnData's CSR
    group. With `key`, the store is a group that holds the array under that name, as xarray wants.
    The options are those of `compute`. A `Factor` is saved as Zarr, and the result is a `Factor`.

    `dims`, `coords` and `attrs` are as for an `xarray.DataArray`, which brings its own. With `dims`
    or `coords`, the tensor becomes the variable `key` (by default its name, or "values") of a new
    or an existing group. The data frames `obs` and `var` make a new AnnData, whose X is the tensor.
    A path inside an AnnData, such as "cells.zarr/obsm/X_pca", adds to it.

    A name that ends in .parquet, .csv or .tsv gives a table. `key` then names the tensor's columns,
    and `coords` maps the names of other columns to their labels, or to what `group_ids` returned.

    Nothing appears at `path` until it is complete. Repeating a finished job does nothing, or
    repairs damaged tiles. `overwrite` makes it again, and is needed to replace anything else.
    A job that uses something whose changes cannot be seen runs again each time, with a warning. A
    save that would cost another program its data, or leave that unreadable, is refused.

    >>> oc.save(oc.cholesky(9 * oc.eye(2)), "factor.zarr")[0].compute()
    array([3., 0.])
    """
    session, output = start_saving("save", {**options})
    return save_in(saving(session, tensor, path, overwrite, **output))


def start_saving(op: str, options: dict[str, Any]) -> tuple[Session, dict[str, Any]]:
    """Split `SaveOptions` into a new session and the keywords that describe the output."""
    output = {name: options.pop(name, None) for name in ("format", "key", *LABEL_NAMES)}
    return new_session(op, options), output


def saving(
    session: Session,
    tensor: TensorLike,
    path: Any,
    overwrite: bool,
    format: str | None = None,
    key: Any = None,
    **labels: Any,
) -> Saving:
    """Check the arguments of `save`, and return its job, which has not started."""
    with session.tell_failure():
        location = locate(path, session.options.storage_options, "save")
    if report := session.options.report:
        check_report_outside(locate(report), location)
    session.is_resumable = None
    with session.tell_failure(str(location)), name_io_errors():
        return _describe_job(session, tensor, location, overwrite, format, key, labels)


def _describe_job(
    session: Session,
    tensor: TensorLike,
    location: Location,
    overwrite: bool,
    format: str | None,
    key: Any,
    labels: dict[str, Any],
) -> Saving:
    (root,) = nodes_of("save", [tensor])
    if not isinstance(tensor, Factor | QuantizedTensor):
        array = as_labelled(tensor)
        output = describe_destination(session, root, location, format, key, labels, array)
        are_ids = isinstance(tensor, SegmentIds)
        notes = Notes((), ("segment_ids",), lambda: {"segment_ids": True}) if are_ids else Notes()
        return Saving(session, root, output, overwrite, notes)
    if given := [name for name, value in labels.items() if value is not None]:
        raise InvalidArgumentError(
            f"save: a {type(tensor).__name__} is saved with no {given[0]}; leave that out"
        )
    if isinstance(tensor, Factor):
        output, notes = describe_output(tensor, root, location, format, key)
        return Saving(session, root, output, overwrite, notes)
    output = output_for(root, location, format, key, is_plain=False)
    if not output.writer.is_store:
        raise InvalidArgumentError(
            f"save: {output.format.name} has no place for a quantized tensor's range; save to "
            ".zarr, or save its .codes"
        )
    notes = Notes(tensor._parts[1:], tensor._list_settings(), tensor._notes)
    return Saving(session, root, output, overwrite, notes)


def save_in(job: Saving) -> Any:
    """Run a job, and return its result opened."""
    job.run()
    output = job.output
    if output.headings:
        data: Data = reopen_table(output, output.format.name != "parquet", job.session.options)
    else:
        data = output.format.reopen(output)
    if "factor" in data.notes:
        return open_factor(Stored(data, job.root), job.root)
    if data.notes.get("quantized"):
        return with_stored_range(Stored(data, job.root), data.notes)
    made = SegmentIds(job.root) if data.notes.get("segment_ids") else Tensor(job.root)
    # Some formats widen the dtype, and a gradient must pass back through that cast.
    return (made if made.dtype == data.dtype else made.astype(data.dtype))._stored_as(data)
