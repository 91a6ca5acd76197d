"""Every error that outcore raises on purpose, and its warning."""

from typing import Any

import numpy as np

from outcore.base.redaction import without_secrets


class OutcoreError(Exception):
    """Base of every error that outcore raises on purpose.

    >>> try:
    ...     oc.cholesky(np.ones((2, 3)))
    ... except oc.OutcoreError as error:
    ...     print(error)
    cholesky: expected square matrices of shape (..., n, n), got shape (2, 3)
    """

    is_final = False  # If it is true, the job's data is the cause, and no rerun can finish it.

    def __init__(self, *args: Any) -> None:
        # Messages quote what users pass, and that may be a URL with a password or a signature.
        super().__init__(*(without_secrets(a) if isinstance(a, str) else a for a in args))


class InvalidArgumentError(OutcoreError, ValueError):
    """A shape, value or option that an op does not accept."""


class InvalidIndexError(InvalidArgumentError, IndexError):
    """An index or axis outside the tensor."""


class UnsupportedError(InvalidArgumentError, TypeError):
    """A dtype or an operation that outcore does not offer."""


class UnofferedIndexError(UnsupportedError, NotImplementedError):
    """A combination of indices that has to be applied one axis at a time."""


class NotPositiveDefiniteError(InvalidArgumentError, np.linalg.LinAlgError):
    """A Cholesky pivot that is not positive."""

    is_final = True


class SingularMatrixError(InvalidArgumentError, np.linalg.LinAlgError):
    """A matrix that cannot be solved with, or that holds a NaN where none can be carried."""

    is_final = True


class ConvergenceError(OutcoreError, np.linalg.LinAlgError):
    """An iteration that ended short of its tolerance.

    `reached` is what the call would have returned, as it was after the last step, or None.

    >>> import pickle
    >>> error = oc.ConvergenceError("eigh: not converged", reached=[1.0, 2.0])
    >>> pickle.loads(pickle.dumps(error)).reached
    [1.0, 2.0]
    """

    is_final = True

    def __init__(self, message: str, reached: Any = None) -> None:
        super().__init__(message)
        self.reached = reached


class BudgetError(OutcoreError, MemoryError):
    """Work that does not fit the memory budget or the disk.

    >>> try:
    ...     oc.eye(100_000).compute(memory="1GiB")
    ... except oc.BudgetError as error:
    ...     print(type(error).__name__)
    BudgetError
    """


class MissingFileError(OutcoreError, FileNotFoundError):
    """A path at which there is nothing."""


class FormatError(OutcoreError, ValueError):
    """A file that is not what its name or header says."""


class IntegrityError(OutcoreError):
    """Stored data that is missing or damaged.

    >>> stored = oc.save(np.ones(3), "a.zarr")
    >>> _ = open("a.zarr/c/0", "wb").close()
    >>> try:
    ...     stored.compute()
    ... except oc.IntegrityError as error:
    ...     print(type(error).__name__)
    IntegrityError
    """


class InputChangedError(OutcoreError):
    """An input or a computation that is no longer the one a job started with.

    >>> np.save("a.npy", np.ones(3))
    >>> opened = oc.open("a.npy")
    >>> np.save("a.npy", np.ones(4))
    >>> try:
    ...     opened.compute()
    ... except oc.InputChangedError as error:
    ...     print(type(error).__name__)
    InputChangedError
    """


class OutputExistsError(OutcoreError, FileExistsError):
    """An output path that holds something else, or that another job is writing.

    >>> _ = oc.save(np.ones(3), "a.zarr")
    >>> try:
    ...     oc.save(np.zeros(3), "a.zarr")
    ... except oc.OutputExistsError as error:
    ...     print(type(error).__name__)
    OutputExistsError
    """


class ClusterError(OutcoreError):
    """A cluster that cannot run the job as it is set up.

    >>> from distributed import Client
    >>> loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    >>> with Client(n_workers=0, **loopback):
    ...     try:
    ...         oc.eye(2).compute(patience=0.1)
    ...     except oc.ClusterError as error:
    ...         print(error)  # doctest: +ELLIPSIS
    the cluster has had no worker for 0.1 seconds; ...
    """


class JobStoppedError(OutcoreError):
    """A run that ended early for a reason outside its data: lost workers, I/O, cancellation.

    >>> run = oc.submit(oc.cholesky(oc.eye(9000) + 1).sum())
    >>> run.cancel()
    True
    >>> try:
    ...     run.result()
    ... except oc.JobStoppedError as error:
    ...     print(type(error).__name__)
    JobStoppedError
    """


class MissingExtraError(OutcoreError, ImportError):
    """An optional dependency that is not installed."""


class OutcoreWarning(UserWarning):
    """Base of every warning: the result is the documented one, but probably not the intended one.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", oc.OutcoreWarning)
    ...     oc.eye(2).sum().item()
    2.0
    """
