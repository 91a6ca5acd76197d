"""Genomic prediction (GBLUP): filter and impute markers, form the relationship matrix, and solve.

    python genomic_prediction.py genotypes.npy phenotypes.npy -o predicted.npy [--memory 512MiB]

Genotypes have a row for each individual, and count one allele of each marker: 0, 1 or 2. A negative
number or NaN is a missing call. A phenotype is NaN for an individual that is only to be predicted.
"""

import argparse

import dask
import numpy as np

import outcore as oc

RAREST_ALLELE, MOST_MISSING = 0.01, 0.1


def form_relationships(genotypes: oc.Tensor) -> oc.Tensor:
    """The first method of VanRaden (2008). A missing call gets its marker's mean."""
    calls = oc.where(genotypes >= 0, genotypes.astype("float64"), np.nan)
    frequency, missing = oc.compute(np.nanmean(calls, 0) / 2, np.isnan(calls).mean(0))
    is_kept = (np.minimum(frequency, 1 - frequency) >= RAREST_ALLELE) & (missing <= MOST_MISSING)
    print("markers kept:", is_kept.sum())
    kept = frequency[is_kept]
    centred = np.nan_to_num(calls[:, is_kept] - 2 * kept)
    return centred @ centred.T / (2 * kept @ (1 - kept))


def predict(relationships: oc.Tensor, phenotypes: np.ndarray, heritability: float) -> oc.Tensor:
    is_known = ~np.isnan(phenotypes)
    known, related = phenotypes[is_known], relationships[:, is_known]
    factor = oc.cho_factor(oc.add_diagonal(related[is_known], 1 / heritability - 1))
    return known.mean() + related @ factor.solve(known - known.mean())


def made_up() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    genotypes = rng.binomial(2, rng.uniform(0, 0.5, 1500), (400, 1500)).astype("int8")
    phenotypes = genotypes @ rng.normal(0, 0.05, 1500) + rng.normal(size=400)
    genotypes[rng.random(genotypes.shape) < rng.uniform(0, 0.12, 1500)] = -1
    phenotypes[::5] = np.nan
    return genotypes, phenotypes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("genotypes", nargs="?", help="without them, a herd is made up")
    parser.add_argument("phenotypes", nargs="?")
    parser.add_argument("-o", "--output", required=True)
    parser.add_argument("--heritability", type=float, default=0.5)
    parser.add_argument("--memory", default="512MiB")
    arguments = parser.parse_args()
    if arguments.genotypes and not arguments.phenotypes:
        parser.error("give the phenotypes' file after the genotypes'")
    files = arguments.genotypes, arguments.phenotypes
    genotypes, phenotypes = map(oc.open, files) if all(files) else map(oc.asarray, made_up())
    with dask.config.set({"outcore.memory": arguments.memory}):
        relationships = form_relationships(genotypes).persist()
        predicted = predict(relationships, phenotypes.compute(), arguments.heritability)
        oc.save(predicted, arguments.output, overwrite=True)
