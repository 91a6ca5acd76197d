"""These tests start real programs. tests/sites/install.sh installs them."""

import pytest
from faults import Gate


@pytest.fixture
def gate(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("gate"))
    yield gate
    gate.open()
