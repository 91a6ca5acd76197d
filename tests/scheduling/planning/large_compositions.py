"""Random compositions on inputs far larger than memory, each with what a careful loop would need.

A seed draws a large matrix, changes it in a few steps, and takes some small results from it. The
files hold no values, so they can only be planned.
"""

import math

import numpy as np

import outcore as oc
from differential_integers import pick

SHAPES = (3_000_000, 200), (300_000, 2000), (30_000, 20_000), (2000, 300_000)


class LargeComposition:
    """`results`, with the bytes that a loop would read, keep in small tensors, and store."""

    def __init__(self, seed, store):
        self.rng, self._store = np.random.default_rng(seed), store
        self.inputs, self.words, self.kept_bytes, self.passes = [], [], 0, 1
        self.costly_bytes = 0  # These take far longer to make again than to store.
        self.dtype = pick(self.rng, ("float32", "float64"))
        x = self.draw_matrix(pick(self.rng, SHAPES))
        for _ in range(self.rng.integers(4)):
            x = self._apply(STEPS, x)
        ends = [self._apply(ENDS, x) for _ in range(self.rng.integers(1, 4))]
        self.results = [self.keep(each) for end in ends for each in end]
        readers = len(ends) + self.passes - 1 + self.words.count("differentiate")
        # A loop would store what is costly if it had two uses, and any matrix that had four.
        self.stored_bytes = self.costly_bytes * (readers > 1) + x.nbytes * (readers > 3)
        # What is generated counts as a byte an element, for the operands of its tiles.
        self.read_bytes = self.passes * max(x.size, sum(each.nbytes for each in self.inputs))

    def _apply(self, choices, *arguments):
        chosen = pick(self.rng, choices)
        self.words.append(chosen.__name__)
        return chosen(self, *arguments)

    def draw_matrix(self, shape):
        return self._apply(SOURCES, shape)

    def draw_axis(self):
        self.words.append(axis := int(self.rng.integers(2)))
        return axis

    def open(self, shape, dtype=None, layout="flat"):
        self.inputs.append(self._store(len(self.inputs), layout, shape, dtype or self.dtype))
        return self.inputs[-1]

    def note_costly(self, tensor):
        self.costly_bytes += tensor.nbytes
        return tensor

    def keep(self, tensor):
        self.kept_bytes += tensor.size * 8
        return tensor


def from_file(case, shape):
    layout = pick(case.rng, ("flat", "flat", "rows", "squares"))
    dtype = pick(case.rng, (case.dtype, "int8"))
    case.words.append(f"{layout} {dtype}")
    return case.open(shape, dtype, layout).astype(case.dtype)


def from_codes(case, shape):
    packed = case.open((shape[0], math.ceil(shape[1] / 4)), "uint8")
    codes = packed[:, :, None] >> np.uint8([0, 2, 4, 6]) & 3
    return codes.reshape(shape[0], -1)[:, : shape[1]].astype(case.dtype)


def from_factors(case, shape):
    return case.open((shape[0], 16)) @ case.open((shape[1], 16)).T


def from_points(case, shape):
    return oc.pairwise(lambda a, b: np.exp(-a @ b.T), *(case.open((n, 3)) for n in shape))


def transform(case, x):
    return pick(case.rng, (np.tanh, abs, lambda x: x * x, lambda x: oc.where(x > 0, x, x / 9)))(x)


def combine(case, x):
    return x - case.draw_matrix(x.shape)


def normalize(case, x):
    case.passes += 1
    return x / case.keep(abs(x).max(case.draw_axis(), keepdims=True))


def transpose(case, x):
    return x.T


def trim(case, x):
    return x[7:, :-3]


def filter_rows(case, x):
    case.kept_bytes += 8 * len(x)
    return x[case.rng.random(len(x)) < 0.8]


def take_triangle(case, x):
    return np.triu(x, 1)


def rotate(case, x):
    return case.note_costly(x @ case.open(x.shape[1:] * 2)) if x.shape[1] <= 2000 else x


def solve(case, x):
    if len(x) > 2000:
        return x
    return case.note_costly(oc.solve_triangular(case.open(x.shape[:1] * 2), x, lower=True))


def reduce(case, x):
    return [pick(case.rng, (np.sum, np.max, np.var, np.argmax))(x, case.draw_axis())]


def rank(case, x):
    return oc.topk(x, 3, case.draw_axis())


def project(case, x):
    x = x.T if case.draw_axis() else x
    return [x @ case.open((x.shape[1], 3))]


def differentiate(case, x):
    weights = case.open(x.shape[1:])
    loss = np.logaddexp(0, case.keep(x @ weights)).sum()
    return [loss, *oc.grad(loss, [weights])]


def select(case, x):
    return [x[case.rng.integers(len(x), size=3)]]


SOURCES = from_file, from_file, from_file, from_codes, from_factors, from_factors, from_points
STEPS = transform, combine, normalize, transpose, trim, filter_rows, take_triangle, rotate, solve
ENDS = reduce, reduce, rank, project, differentiate, select
