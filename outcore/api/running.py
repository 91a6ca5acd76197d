"""The calls that run tensors, or say what running them would take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from outcore.api.conversion import TensorLike, as_node, new_session, to_user
from outcore.api.factor import Factor
from outcore.api.factor_stores import describe_output, open_factor
from outcore.api.quantized import QuantizedTensor, with_stored_range
from outcore.api.tensor import Tensor
from outcore.base.errors import InvalidArgumentError
from outcore.display import plan_view
from outcore.graph.core.node import Node
from outcore.graph.origins import Stored
from outcore.scheduling import computing
from outcore.scheduling.jobs.outputs import output_for
from outcore.scheduling.jobs.save import Notes, Saving
from outcore.scheduling.planning.summary import PlanData
from outcore.scheduling.session import Session
from outcore.storage.files.locate import locate


@dataclass(frozen=True, repr=False)
class Plan(PlanData):
    """What a run would take. It prints as a table, and shows a diagram in a notebook.

    `peak_memory`, `tasks`, `flops`, `bytes_read`, `bytes_written`, `scratch_bytes` and `seconds`
    are for the whole run, and `stages` has the same for each tensor that it makes.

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


def compute(*tensors: TensorLike, **options: Any) -> tuple[Any, ...]:
    """Return the tensors' values, from one run in which shared work is done once.

    Every run takes these options, which can also be set under `outcore.*` in Dask's config:

    - `memory`, such as "512MiB": the peak size of each worker or, with no cluster, how far this
      process may grow. By default it comes from the workers' limits, or from the machine.
    - `client`: a `distributed.Client`; by default the current one, and with False none.
    - `scratch`: the folder or URL for intermediates, and `storage_options` for URLs.
    - `progress`: whether to show progress; by default, once a run has taken a moment.
    - `report`: a file to which planned and measured figures are written as JSON.
    - `threads`: how many tasks run at once without a cluster; by default one a core.
    - `patience`: how long to wait for a cluster that does no work; by default two minutes.
    - `max_tile`, a cap on a tile's edge, and `sparse_kernel`, "compiled" or "pydata".

    >>> factor = oc.cholesky([[4.0]])
    >>> oc.compute(factor, factor + 1, memory="64MiB")
    (array([[2.]]), array([[3.]]))
    """
    return compute_in(new_session("compute", options), tensors)


def compute_in(session: Session, tensors: Sequence[TensorLike]) -> tuple[Any, ...]:
    """Do the work of `compute` in a session that the caller has made."""
    return tuple(map(to_user, computing.compute(session, nodes_of("compute", tensors))))


def plan(*tensors: TensorLike, **options: Any) -> Plan:
    """Return the plan for saving the tensors. `compute` needs room for the results besides.

    It takes the options of `compute`, and `workers` and `threads` for a cluster that is not there.

    >>> oc.plan(oc.eye(1000) + 1).bytes_written >= 8_000_000
    True
    """
    session = new_session("plan", options, also=("workers",))
    if not tensors:
        raise InvalidArgumentError("plan: expected at least one tensor")
    return Plan(**vars(computing.plan(session, nodes_of("plan", tensors))))


def save(
    tensor: TensorLike,
    path: Any,
    overwrite: bool = False,
    *,
    format: str | None = None,
    key: str | None = None,
    **options: Any,
) -> Tensor | Any:
    """Compute `tensor` into a file, and return it opened. After a crash, the same call resumes.

    The name chooses the format: .npy, .bin (no header), .mtx, .mtx.gz, sparse .npz, or else Zarr.
    `format="anndata"` writes AnnData's CSR group. With `key`, the store is a group that holds the
    array under that name, as xarray wants. The options are those of `compute`. A `Factor` is saved
    as Zarr, and the result is a `Factor` again.

    Nothing appears at `path` until it is complete. Repeating a finished job does nothing, or mends
    the tiles that are damaged; anything else at `path` is replaced only with `overwrite`. A job
    that uses something whose changes cannot be seen runs again each time, with a warning. A save
    that would leave another program's file or group unreadable to that program is refused.

    >>> oc.save(oc.cholesky(9 * oc.eye(2)), "factor.zarr")[0].compute()
    array([3., 0.])
    """
    return save_in(saving(new_session("save", options), tensor, path, overwrite, format, key))


def saving(
    session: Session,
    tensor: TensorLike,
    path: Any,
    overwrite: bool,
    format: str | None = None,
    key: str | None = None,
) -> Saving:
    """Check the arguments of `save`, and return its job, which has not started."""
    (root,) = nodes_of("save", [tensor])
    location = locate(path, session.options.storage_options, "save")
    if isinstance(tensor, Factor):
        output, notes = describe_output(tensor, root, location, format, key)
        return Saving(session, root, output, overwrite, notes)
    output = output_for(root, location, format, key)
    if not isinstance(tensor, QuantizedTensor):
        return Saving(session, root, output, overwrite)
    if not output.writer.is_store:
        raise InvalidArgumentError(
            f"save: {output.format.name} has no place for a quantized tensor's range; save to "
            ".zarr, or save its .codes"
        )
    notes = Notes(tensor._parts[1:], (tensor.mode, tensor.narrow_range), tensor._notes)
    return Saving(session, root, output, overwrite, notes)


def save_in(job: Saving) -> Tensor | Any:
    """Run a job, and return its result opened."""
    job.run()
    data = job.output.format.reopen(job.output)
    if "factor" in data.notes:
        return open_factor(Stored(data, job.root), job.root)
    if data.notes.get("quantized"):
        return with_stored_range(Stored(data, job.root), data.notes)
    made = Tensor(job.root)
    # Some formats widen the dtype, and a gradient must pass back through that cast.
    return (made if made.dtype == data.dtype else made.astype(data.dtype))._stored_as(data)
