import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from outcore.base.errors import FormatError, InputChangedError
from outcore.storage.files.locate import locate
from outcore.storage.formats.registry import open_data
from outcore.storage.triplets.loading import load_entries

REAL = "%%MatrixMarket matrix coordinate real general\n"
INTEGER = REAL.replace("real", "integer")
CLEAN = REAL + "% note\n2 3 2\n1 1 150\n2 3 -0.25\n"


def opened(tmp_path, text, name="a.mtx"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_data(locate(tmp_path / name))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \n\n"),
        CLEAN.replace(" ", "\t"),
        CLEAN.upper(),
        CLEAN.lower(),
        CLEAN.rstrip(),
        CLEAN[1:],
        "\ufeff" + CLEAN,
        "\n" + CLEAN,
        CLEAN.replace("150", "+1.5D+02").replace("0.25", "2.5d-1"),
        CLEAN.replace("150\n", "150\n % among the entries\n"),
        CLEAN.replace("note", "caf\xe9").encode("latin-1"),
        REAL + "2 3 3\n1 1 100\n2 3 -0.25\n1 1 50\n",
    ],
)
def test_spellings_read_as_the_clean_file(tmp_path, text):
    assert load_entries(opened(tmp_path, text)).toarray().tolist() == [[150, 0, 0], [0, 0, -0.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: expected a banner"),
        ("2 2 1\n1 1 1\n", "line 1: expected a banner"),
        (REAL.replace("real", "quaternion"), "line 1: .*field is 'quaternion'"),
        (REAL, "line 2: expected the size line"),
        (REAL + "2 2\n", "line 2: expected the size line"),
        (REAL + "2 2 1\n1 1 1,5\n", "line 3: .*comma"),
        (REAL + "2 2 1\n\n1 1 1.5abc\n", "line 4: .*'1.5abc'"),
        (REAL + "2 2 1\n1 1 50%\n", "line 3: .*'50%'"),
        (REAL + "2 2 1\n1 1 1_0\n", "line 3"),
        (REAL + "2 2 1\n1 1 1 7\n", "line 3: .*4 fields"),
        (REAL + "2 2 2\n1 1 inf\n1 2 1e999\n", "line 4: .*too large"),
        (REAL + "2 2 1\n0 1 1\n", "line 3: .*row outside 1 to 2"),
        (REAL + "2 2 1\n% note\n1 3 1\n", "line 4: .*column outside 1 to 2"),
        (REAL + "2 2 1\n1.5 1 1\n", "line 3: .*row '1.5'"),
        (REAL + "2 2 2\n1 1 1\n", "line 2: .*ends after 1"),
        (REAL + "2 2 1\n1 1 1\n2 2 1\n", "line 4: .*one more"),
        (INTEGER + "2 2 1\n1 1 1.5\n", "line 3: .*whole number"),
        (INTEGER + f"2 2 1\n1 1 {2**63}\n", "line 3: .*int64"),
        (INTEGER + f"2 2 2\n1 1 {2**62}\n1 1 {2**62}\n", "overflow"),
        (REAL.replace("general", "symmetric") + "2 2 2\n2 1 1\n1 2 1\n", "line 4: .*one triangle"),
        (REAL.replace("general", "symmetric") + "2 3 0\n", "line 2: .*square"),
        (REAL.replace("general", "skew-symmetric") + "2 2 1\n1 1 1\n", "line 3: .*diagonal"),
        (REAL.replace("real general", "complex hermitian") + "1 1 1\n1 1 1 1\n", "not real"),
    ],
)
def test_faults_are_refused_with_their_line(tmp_path, text, message):
    with pytest.raises(FormatError, match=message):
        load_entries(opened(tmp_path, text))


@pytest.mark.parametrize(
    "text",
    [
        REAL + f"5 5 {10**15}\n1 1 1\n",
        REAL + f"{10**15} 5 1\n1 1 1\n",
        REAL.replace("coordinate", "array") + "1000000 1000000\n1\n",
    ],
)
def test_absurd_sizes_are_refused_on_opening(tmp_path, text):
    with pytest.raises(FormatError, match="line 2"):
        opened(tmp_path, text)


def test_line_numbers_carry_across_batches(tmp_path):
    entries = opened(tmp_path, REAL + "2 2 5001\n" + "1 1 1.25\n\n" * 5000 + "1 1 x\n")
    with pytest.raises(FormatError, match="line 10003:"):
        list(entries.batches(1))


def test_integers_are_exact(tmp_path):
    text = INTEGER + f"1 3 3\n1 1 {2**63 - 1}\n1 2 1e+05\n1 3 {2**53 + 1}.0\n"
    assert load_entries(opened(tmp_path, text)).data.tolist() == [2**63 - 1, 100000, 2**53 + 1]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
def test_every_symmetry_matches_scipy(tmp_path, sparse, symmetry):
    a = np.random.default_rng(0).normal(size=(70, 70, 2)) @ [1, 1j]
    a = {"general": a[:50], "symmetric": a + a.T, "hermitian": a + a.conj().T}.get(
        symmetry, a - a.T
    )
    scipy.io.mmwrite(tmp_path / "a.mtx", sp.coo_array(a) if sparse else a, symmetry=symmetry)
    entries = open_data(locate(tmp_path / "a.mtx"))
    found = load_entries(entries)
    assert entries.sparse == sparse
    np.testing.assert_array_equal(found.toarray() if sparse else found, a)


def test_gzip_whole_and_cut_short(tmp_path):
    packed = gzip.compress(CLEAN.encode())
    assert load_entries(opened(tmp_path, packed, "a.mtx.gz")).sum() == 149.75
    with pytest.raises(FormatError, match="gzip"):
        load_entries(opened(tmp_path, packed[:-6], "b.mtx.gz"))


def test_a_changed_file_is_noticed(tmp_path):
    entries = opened(tmp_path, CLEAN)
    (tmp_path / "a.mtx").write_text(CLEAN + "\n")
    with pytest.raises(InputChangedError):
        load_entries(entries)
