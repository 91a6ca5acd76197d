"""The differential test's steps for tables, and for segment ops on unsorted ids."""

import numpy as np
import pandas as pd

import outcore as oc


def draw_ids(case, rows):
    """Return ids, of which a few are -1, as a value; and the number of segments."""
    count = round(np.exp(case.rng.uniform(0, np.log(2 * rows))))
    ids = (count * case.rng.random(rows) ** case.rng.choice([1, 4])).astype("int32")
    ids[case.rng.random(rows) < 0.05] = -1
    return case.source((rows,), False, ids)._replace(scale=1), count


def apply_in_pandas(name, data, ids, count):
    """Apply an op that skips NaN. Where it gives NaN, this gives 0."""
    groups = pd.DataFrame(data.reshape(len(ids), -1)).groupby(np.where(ids < 0, np.nan, ids))
    result = getattr(groups, name)()
    if not name.startswith("cum"):
        result = result.reindex(range(count), fill_value=float(name == "prod"))
    return np.nan_to_num(result.to_numpy(float)).reshape(-1, *data.shape[1:])


def draw_unsorted(case, x):
    """Return a step's name, op, operands and reference."""
    name = case.rng.choice(
        ["sum", "prod", "mean", "min", "max", "cumsum", "cumprod", "cummin", "cummax"]
    )
    rows = len(x.expected)
    (ids, count), op = draw_ids(case, rows), getattr(oc, f"unsorted_segment_{name}")
    gaps = np.where(case.rng.random(x.expected.shape) < 0.1, np.nan, 1)
    gaps = case.source(gaps.shape, False, gaps)._replace(scale=1)

    def prepare(a, gaps):
        if isinstance(a, oc.Tensor) and x.tensor.is_sparse and "prod" not in name:
            return a.real
        a = a.todense().real if isinstance(a, oc.Tensor) else a.real
        if "prod" in name:
            return (1 + a / (8 * rows)) * gaps
        return a if x.tensor.is_sparse else a * gaps

    return (
        op.__name__,
        lambda a, gaps, ids: np.nan_to_num(op(prepare(a, gaps), ids, count, skipna=True)),
        (x, gaps, ids),
        lambda a, gaps, ids: apply_in_pandas(name, prepare(a, gaps), ids, count),
    )


def draw_table(case, x):
    """The same for a step that adds a table's running totals by label to the rows of `x`."""
    rng, rows = case.rng, len(x.expected)
    labels = pd.Series(rng.integers(-1, round(rows ** rng.random()), rows) * 10**7)
    labels = labels.map("k{}".format) if rng.random() < 0.6 else labels
    frame = pd.DataFrame({"label": labels, "value": rng.integers(-8, 9, rows) / 8})
    case.files += 1
    if rng.random() < 0.3:
        frame.to_csv(path := case.folder / f"input{case.files}.csv")
    else:
        size = max(1, rows // int(rng.integers(1, 9)))
        frame.to_parquet(path := case.folder / f"input{case.files}.parquet", row_group_size=size)
    max_tile = max(8, rows // int(rng.integers(1, 9)))

    def ours(a):
        ids, names = oc.group_ids(path, "label", max_tile=max_tile, client=False)
        return a.todense().T + oc.unsorted_segment_cumsum(oc.open(path, "value"), ids, len(names))

    totals = frame.groupby("label").value.cumsum().to_numpy()
    return f"totals of a {path.suffix} table", ours, (x,), lambda a: a.T + totals
