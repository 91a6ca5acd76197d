"""Every error that outcore raises on purpose."""

import numpy as np


class OutcoreError(Exception):
    """Base of every error that outcore raises on purpose.

    >>> try:
    ...     oc.cholesky(np.ones((2, 3)))
    ... except oc.OutcoreError as error:
    ...     print(error)
    cholesky: expected square matrices of shape (..., n, n), got shape (2, 3)
    """


class InvalidArgumentError(OutcoreError, ValueError):
    """A shape, value or option that an op does not accept."""


class InvalidIndexError(InvalidArgumentError, IndexError):
    """An index or axis outside the tensor."""


class UnsupportedError(InvalidArgumentError, TypeError):
    """A dtype or an operation that outcore does not offer."""


class NotPositiveDefiniteError(InvalidArgumentError, np.linalg.LinAlgError):
    """A Cholesky pivot that is not positive."""


class BudgetError(OutcoreError, MemoryError):
    """Work that does not fit the memory budget or the disk."""


class MissingFileError(OutcoreError, FileNotFoundError):
    """A path at which there is nothing."""


class FormatError(OutcoreError, ValueError):
    """A file that is not what its name or header says."""


class IntegrityError(OutcoreError):
    """Stored data that is missing or damaged."""


class InputChangedError(OutcoreError):
    """An input or a computation that is no longer the one a job started with."""


class OutputExistsError(OutcoreError, FileExistsError):
    """An output path that holds something else, or that another job is writing."""


class ClusterError(OutcoreError):
    """A cluster that cannot run the job as it is set up."""


class JobStoppedError(OutcoreError):
    """A run that ended early for a reason outside its data: lost workers, I/O, cancellation."""


class MissingExtraError(OutcoreError, ImportError):
    """An optional dependency that is not installed."""
