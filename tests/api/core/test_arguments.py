"""An argument is either honoured or refused, and the refusal's remedy works."""

import numpy as np
import pytest
import scipy.sparse as sp
from click.testing import CliRunner

import outcore as oc
from outcore.cli import main

A = np.array([[4.0, 2.0], [2.0, 10.0]])
T = oc.asarray(A)
SPARSE = sp.csr_array(A)


@pytest.mark.parametrize(
    ("refused", "message", "remedy"),
    [
        (lambda: oc.cho_factor(A, False), "lower=False", lambda: oc.cho_factor(A, lower=False)),
        (
            lambda: oc.solve_triangular(np.tril(A), A, "T"),
            "trans= by name",
            lambda: oc.solve_triangular(np.tril(A), A, trans="T"),
        ),
        (
            lambda: oc.sparse_matmul(A, SPARSE, a_is_sparse=True),
            "leave out a_is_sparse",
            lambda: oc.sparse_matmul(A, SPARSE, b_is_sparse=True),
        ),
        (
            lambda: oc.sparse_matmul(SPARSE, A, b_is_sparse=True),
            "leave out b_is_sparse",
            lambda: oc.sparse_matmul(SPARSE, A),
        ),
        (
            lambda: oc.segment_cummin(A, [0, 0], exclusive=True),
            "leave out exclusive",
            lambda: oc.segment_cummin(A, [0, 0]),
        ),
        (lambda: oc.group_ids([1], blank_rows="keep"), "blank_rows", lambda: oc.group_ids([1])),
        (lambda: oc.group_ids(["1"], compare="value"), "compare", lambda: oc.group_ids(["1"])),
        (
            lambda: oc.quantize(A, narrow_range=True),
            "SCALED",
            lambda: oc.quantize(A, dtype="int8", mode="SCALED", narrow_range=True),
        ),
        (lambda: np.asarray(T, copy=False), "copy=False", lambda: np.asarray(T)),
        (lambda: np.clip(T, 1, 2, min=3), "twice", lambda: np.clip(T, min=3)),
        (
            lambda: np.einsum("ij,jk", T, T, optimize=["einsum_path", (0, 1)]),
            "path",
            lambda: np.einsum("ij,jk", T, T, optimize=True),
        ),
        (lambda: T.to_dask(report="run.json"), "leave out report", T.to_dask),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(refused, message, remedy):
    with pytest.raises(oc.OutcoreError, match=message):
        refused()
    assert remedy() is not None


def test_a_function_that_draws_random_numbers_needs_a_dtype():
    def jitter(block):
        return block + np.random.default_rng().random(block.shape)

    with pytest.raises(oc.OutcoreError, match="random numbers, pass dtype="):
        T.map_blocks(jitter)
    np.testing.assert_array_equal(np.floor(T.map_blocks(jitter, dtype=float).compute()), A)


def test_a_cluster_takes_neither_threads_nor_imagined_workers(client):
    with pytest.raises(oc.OutcoreError, match="client=False"):
        T.compute(client=client, threads=2)
    np.testing.assert_array_equal(T.compute(client=False, threads=2), A)
    with pytest.raises(oc.OutcoreError, match="workers stands in"):
        oc.plan(T + 1, client=client, workers=3)
    assert oc.plan(T + 1, workers=3, threads=2, memory="1GiB").tasks


def test_open_checks_the_kind_and_the_options_for_tables(tmp_path):
    array, factor = tmp_path / "a.npy", tmp_path / "factor.zarr"
    np.save(array, A)
    oc.save(oc.cho_factor(A), factor)
    np.testing.assert_allclose(oc.open(factor, kind=oc.Factor).solve(A[0]), [1, 0], atol=1e-12)
    for path, options, message in [
        (array, {"kind": oc.Factor}, "holds no Factor"),
        (array, {"kind": oc.QuantizedTensor}, "holds no QuantizedTensor"),
        (factor, {"kind": oc.Tensor}, "holds no Tensor"),
        (array, {"kind": "factor"}, "kind is 'factor'"),
        (array, {"blank_rows": "skip"}, "leave out blank_rows"),
    ]:
        with pytest.raises(oc.OutcoreError, match=message):
            oc.open(path, **options)
        assert oc.open(path).shape == A.shape


def test_a_list_means_several_results_even_if_their_shapes_agree():
    (results,) = oc.compute([T[0], T[1].astype(int)])
    assert [(each.tolist(), each.dtype.kind) for each in results] == [([4, 2], "f"), ([2, 10], "i")]
    assert type(results) is list
    np.testing.assert_array_equal(oc.compute(np.stack([T[0], T[1]]))[0], A)


def test_a_list_is_planned_as_its_items_are():
    items = [oc.cho_factor(A), T + 1]
    listed, apart = oc.plan(items), oc.plan(*items)
    assert [each.name for each in listed.stages] == [each.name for each in apart.stages]
    assert len(listed.stages) == 2


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        (["segment-prod", "a.npy", "ids.npy", "-o", "out.npy"], ["--compare", "text"]),
        (["convert", "a.csv", "out.npz", "--rows", "i", "--columns", "j"], ["--decode"]),
        (["quantize", "a.safetensors", "-o", "out.safetensors"], ["--dense"]),
    ],
)
def test_a_flag_that_does_not_apply_is_refused(words, flags):
    result = CliRunner().invoke(main, [*words, *flags])
    assert result.exit_code == 2
    assert flags[0] in result.output.partition("Error")[2]


@pytest.mark.integration
def test_the_commands_threads_go_to_the_workers_that_it_starts(tmp_path):
    table, output = tmp_path / "a.csv", tmp_path / "sums.csv"
    table.write_text("k,v\na,1\nb,2\na,3\n")
    flags = "--values v --by k --op sum --workers 1 --threads 2 --memory 1GiB -q"
    words = ["segment-prod", str(table), "-o", str(output), *flags.split()]
    assert CliRunner().invoke(main, words).exit_code == 0
    assert oc.open(output, "v").compute().tolist() == [4, 2]
