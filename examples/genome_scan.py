"""A genome scan: regress a trait on each variant of a PLINK .bed file, allowing for covariates.

    python genome_scan.py cohort.bed trait.npy [covariates.npy] [-o t.npy] [--memory 512MiB]

The trait and the covariates have a row for each individual in the .bed file, and no gaps. A
missing call gets its variant's mean. The file is read once, and its codes are never stored
unpacked.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import outcore as oc

MAGIC = b"\x6c\x1b\x01"
SHIFTS = 0, 2, 4, 6


def read_bed(path: Path, individuals: int) -> oc.Tensor:
    """A row of 2-bit codes for each variant: 0, 2 or 3 for 2, 1 or 0 copies; 1 if missing."""
    width = -(-individuals // 4)
    variants, rest = divmod(path.stat().st_size - len(MAGIC), width)
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC or rest:
            raise SystemExit(f"{path} is not a variant-major .bed file of {individuals} people")
    packed = oc.immutable_const(path, "uint8", (variants, width), offset=len(MAGIC))
    codes = np.stack([packed >> shift & 3 for shift in SHIFTS], axis=-1)
    return codes.reshape(variants, -1)[:, :individuals]


def scan(codes: oc.Tensor, trait: np.ndarray, covariates: np.ndarray) -> oc.Tensor:
    """Each variant's t statistic. It is NaN for one that does not vary."""
    basis = np.linalg.qr(np.column_stack([np.ones(len(trait)), covariates]))[0]
    residual = trait - basis @ (basis.T @ trait)
    is_called = codes != 1
    copies = (2 - (codes >> 1) - (codes & 1)) * is_called
    centred = (copies - copies.sum(1, keepdims=True) / is_called.sum(1, keepdims=True)) * is_called
    products = centred @ np.column_stack([residual, basis])
    squares = (centred * centred).sum(1) - (products[:, 1:] ** 2).sum(1)
    correlation = products[:, 0] / np.sqrt(squares * (residual @ residual))
    return correlation * np.sqrt((len(trait) - basis.shape[1] - 1) / (1 - correlation**2))


def made_up(path: Path) -> tuple[Path, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    copies = rng.binomial(2, rng.uniform(0.1, 0.5, (5000, 1)), (5000, 1000))
    covariates = rng.normal(size=(1000, 2))
    trait = copies[1234] - 0.7 * copies[77] + covariates.sum(1) + rng.normal(size=1000)
    codes = np.where(rng.random(copies.shape) < 0.02, 1, np.array([3, 2, 0])[copies])
    path.write_bytes(MAGIC + (codes.reshape(-1, 4) << SHIFTS).sum(1).astype("uint8").tobytes())
    return path, trait, covariates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("bed", nargs="?", type=Path, help="without it, a cohort is made up")
    parser.add_argument("trait", nargs="?", type=np.load)
    parser.add_argument("covariates", nargs="?", type=np.load)
    parser.add_argument("-o", "--output", help="a .npy file for every variant's t statistic")
    parser.add_argument("--memory", default="512MiB")
    arguments = parser.parse_args()
    bed, trait, covariates = arguments.bed, arguments.trait, arguments.covariates
    if bed and trait is None:
        parser.error("give the trait's file after the .bed file")
    with tempfile.TemporaryDirectory() as folder:
        if not bed:
            bed, trait, covariates = made_up(Path(folder) / "cohort.bed")
        covariates = np.empty((len(trait), 0)) if covariates is None else covariates
        t = scan(read_bed(bed, len(trait)), trait, covariates)
        strongest = oc.topk(np.nan_to_num(abs(t)), min(5, len(t)))[1]
        t, strongest = oc.compute(t, strongest, memory=arguments.memory)
    print("strongest variants:", *strongest)
    print("their t statistics:", *(f"{each:.6g}" for each in t[strongest]))
    if arguments.output:
        np.save(arguments.output, t)
