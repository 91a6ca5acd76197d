"""What one unit invested in each share grows to, its lowest value, and its deepest drawdown.

    python compounded_returns.py stocks.csv

The table, CSV or Parquet, has the columns symbol, date (Jan 1 2000 or 2000-01-01) and price.
"""

import argparse
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import outcore as oc


def compound(share: np.ndarray, price: oc.Tensor) -> list[oc.Tensor]:
    """Each share's final value, lowest value and drawdown. Rows are sorted by share and date."""
    returns = oc.where(share[1:] == share[:-1], price[1:] / price[:-1], 1.0)
    growth = oc.concatenate([[1.0], returns])
    value = oc.segment_cumprod(growth, share)
    drawdown = 1 - value / oc.segment_cummax(value, share)
    return [
        oc.segment_prod(growth, share),
        oc.segment_min(value, share),
        oc.segment_max(drawdown, share),
    ]


def parse_date(text: str) -> datetime:
    return (
        datetime.strptime(text, "%b %d %Y") if text[0].isalpha() else datetime.fromisoformat(text)
    )


def report(path: Path) -> None:
    price = oc.open(path, "price", blank_rows="skip")
    (share, symbols), (day, dates) = oc.group_ids(path, "symbol"), oc.group_ids(path, "date")
    share, day, are_positive = oc.compute(share, day, (price > 0).all())
    if not len(price):
        raise ValueError("there are no rows below the header")
    if min(share.min(), day.min()) < 0 or not are_positive:
        raise ValueError("every row needs a symbol, a date and a price above 0")
    # Only the distinct dates are parsed. Rows that are in date order already would need no sorting.
    order = np.lexsort((np.array([parse_date(str(each)) for each in dates], "M8[s]")[day], share))
    for symbol, *figures in zip(
        symbols, *oc.compute(*compound(share[order], price[order])), strict=True
    ):
        print(
            f"final value, lowest value and drawdown of {symbol}:", *(f"{x:.6f}" for x in figures)
        )


def make_up_prices(path: Path) -> Path:
    walks = np.random.default_rng(0).normal(0.005, 0.05, (3, 120)).cumsum(axis=1)
    days = np.datetime64("2000-01-01") + np.arange(120)
    labels = {"symbol": np.tile(["A", "B", "C"], 120), "date": days.repeat(3)}
    oc.save(np.exp(walks).T.ravel(), path, key="price", coords=labels)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", nargs="?", type=Path)
    with TemporaryDirectory() as folder:
        try:
            report(parser.parse_args().path or make_up_prices(Path(folder) / "prices.csv"))
        except (oc.OutcoreError, ValueError) as error:
            raise SystemExit(str(error)) from None
