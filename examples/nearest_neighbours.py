"""Exact nearest neighbours: for each query, the closest of more points than memory holds.

    python nearest_neighbours.py points.npy queries.npy -o nearest.npy [-k 10] [--memory 512MiB]

Both files have a row for each point. The distances are made and dropped in batches, so none is
stored. They come from a product, which loses digits if the points lie far from the origin.
"""

import argparse

import numpy as np

import outcore as oc


def find_nearest(
    points: oc.Tensor, queries: oc.Tensor | np.ndarray, k: int
) -> tuple[oc.Tensor, oc.Tensor]:
    """The distances and the rows of each query's `k` nearest points, the nearest first."""
    # |p - q|² is |p|² - 2 q·p + |q|², and the last term does not change a query's ranking.
    scores, rows = oc.topk((points * points).sum(1) - 2 * queries @ points.T, k, largest=False)
    squares = scores + (queries * queries).sum(1, keepdims=True)
    return np.sqrt(np.maximum(squares, 0)), rows


def made_up() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    points = rng.standard_normal((20_000, 32), "float32")
    return points, points[::100] + rng.standard_normal((200, 32), "float32") / 10


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("points", nargs="?", help="without them, some are made up")
    parser.add_argument("queries", nargs="?")
    parser.add_argument("-o", "--output", help="a .npy file for the rows of the neighbours")
    parser.add_argument("-k", type=int, default=10)
    parser.add_argument("--memory", default="512MiB")
    arguments = parser.parse_args()
    if arguments.points and not arguments.queries:
        parser.error("give the queries' file after the points'")
    files = arguments.points, arguments.queries
    inputs = map(oc.open, files) if all(files) else map(oc.asarray, made_up())
    points, queries = (x.astype(np.result_type(x.dtype, "float32")) for x in inputs)
    nearest = find_nearest(points, queries, arguments.k)
    distances, rows = oc.compute(*nearest, memory=arguments.memory)
    print("mean distance by rank:", *(f"{each:.6g}" for each in distances.mean(0)))
    if arguments.output:
        np.save(arguments.output, rows)
