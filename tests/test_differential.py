"""A quick, seeded part of the differential test. benchmarks/differential_soak.py runs the rest."""

import pytest

import outcore as oc
from differential import (
    FIRST_ANALYSIS_SEED,
    FIRST_FACTOR_SEED,
    FIRST_INTEGER_SEED,
    FIRST_TABLE_SEED,
    FIRST_WEIGHTS_SEED,
    check_case,
)
from helpers import keep_quick
from strict_runs import run_strictly

# These seeds reach a transpose that is undone, and the freeing of a stage that no task needs.
RARE_SEEDS = 1245, 1800, 4908
FACTOR_SEEDS = range(FIRST_FACTOR_SEED, FIRST_FACTOR_SEED + 25)
ANALYSIS_SEEDS = range(FIRST_ANALYSIS_SEED, FIRST_ANALYSIS_SEED + 30)
TABLE_SEEDS = range(FIRST_TABLE_SEED, FIRST_TABLE_SEED + 12)
INTEGER_SEEDS = range(FIRST_INTEGER_SEED, FIRST_INTEGER_SEED + 150)
SEEDS = *range(150), *RARE_SEEDS, *FACTOR_SEEDS, *ANALYSIS_SEEDS, *TABLE_SEEDS
QUICK_SEEDS = *range(50), *RARE_SEEDS, *FACTOR_SEEDS[:10], *ANALYSIS_SEEDS[:15], *TABLE_SEEDS


@pytest.mark.parametrize("seed", keep_quick(SEEDS, QUICK_SEEDS))
def test_a_random_composition_matches_numpy(seed, tmp_path):
    with run_strictly(seed):
        check_case(seed, tmp_path)


@pytest.mark.parametrize("seed", range(FIRST_WEIGHTS_SEED, FIRST_WEIGHTS_SEED + 10))
def test_a_random_composition_with_weights_matches_numpy(seed, tmp_path):
    with run_strictly(seed):
        check_case(seed, tmp_path)


def test_the_budget_that_is_advised_for_a_long_index_is_enough(tmp_path):
    oc.segment_sum([1.0], [0]).compute()  # Otherwise the advice would be for Numba.
    with run_strictly(seed := FIRST_WEIGHTS_SEED + 833):
        check_case(seed, tmp_path)


@pytest.mark.parametrize("seed", keep_quick(INTEGER_SEEDS, INTEGER_SEEDS[:15]))
def test_integers_near_their_limits_are_exact_or_refused(seed, tmp_path):
    with run_strictly(seed):
        check_case(seed, tmp_path)


@pytest.mark.parametrize("seed", range(150, 170))
def test_a_random_composition_matches_numpy_on_workers(seed, tmp_path, client):
    with run_strictly(seed):
        check_case(seed, tmp_path, client)
