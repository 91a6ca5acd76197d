"""These tests start real programs. tests/sites/install.sh installs them."""

import pytest
from faults import Gate

# These are programs, which must not run when their docstrings are searched for examples.
collect_ignore = ["sftp_filter.py", "windows_job.py"]


@pytest.fixture
def gate(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("gate"))
    yield gate
    gate.open()
