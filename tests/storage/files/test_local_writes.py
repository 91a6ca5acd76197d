"""A local file holds exactly the parts that were put, however the system takes them."""

import os

import numpy as np
import pytest

from outcore.storage.files.local import LocalLocation


@pytest.mark.parametrize("most", [0, 5, 250, 10**6])
def test_short_writes_and_reused_buffers_lose_nothing(most, tmp_path, monkeypatch):
    def parts():
        buffer = np.empty(100, np.uint8)
        for value in range(60):
            buffer[...] = value
            yield buffer.data if value % 25 < 2 else buffer.tobytes()

    monkeypatch.setattr(os, "writev", lambda file, views: os.write(file, b"".join(views)[:most]))
    LocalLocation(str(tmp_path)).put("file", parts())
    assert (tmp_path / "file").read_bytes() == np.arange(60, dtype=np.uint8).repeat(100).tobytes()
