"""Every retry follows one schedule, however the calls are nested."""

import errno
from types import SimpleNamespace

import pytest

from outcore.base import retrying
from outcore.base.retrying import retry, retry_request


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(retrying, "time", SimpleNamespace(sleep=(slept := []).append))
    return slept


def fail():
    raise ConnectionError("down")


def reword():
    try:
        retry_request(fail)
    except OSError as error:
        raise ConnectionError(f"a.zarr: {error}") from None


@pytest.mark.parametrize("action", [fail, reword, lambda: retry_request(reword)])
@pytest.mark.parametrize(("outer", "seconds"), [(retry_request, 2), (retry, 15)])
def test_a_lasting_fault_is_waited_for_once(outer, seconds, action, pauses):
    with pytest.raises(ConnectionError, match="down"):
        outer(action)
    assert sum(pauses) == pytest.approx(seconds, abs=0.1)


def test_each_request_of_a_task_outlives_its_own_outage_and_the_task_is_not_repeated(pauses):
    starts, retried = [], []

    def task():
        starts.append(1)
        return [retry_request(lambda end=end: sum(pauses) > end or fail()) for end in (10, 20)]

    assert retry(task, retried=retried) == [True, True]
    assert (len(starts), retried) == (1, [ConnectionError] * len(pauses))


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.ENOENT, errno.EACCES])
def test_an_error_that_cannot_pass_is_raised_at_once(number, pauses):
    def refuse():
        raise OSError(number, "refused")

    with pytest.raises(OSError, match="refused"):
        retry(refuse)
    assert not pauses
