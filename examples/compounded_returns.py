"""What one unit invested in each share grows to, and its lowest value on the way.

    python compounded_returns.py stocks.csv

The file has the columns symbol, date (Jan 1 2000 or 2000-01-01) and price.
"""

import argparse
from datetime import datetime
from pathlib import Path

import numpy as np
from csv_columns import label, positive, read_columns

import outcore as oc


def compound(share: np.ndarray, price: oc.Tensor) -> tuple[oc.Tensor, oc.Tensor]:
    """Each share's final and lowest value. Rows are sorted by share and date."""
    returns = oc.where(share[1:] == share[:-1], price[1:] / price[:-1], 1.0)
    growth = oc.concatenate([[1.0], returns])
    return oc.segment_prod(growth, share), oc.segment_min(oc.segment_cumprod(growth, share), share)


def day_of(text: str) -> datetime:
    return (
        datetime.strptime(text, "%b %d %Y") if text[:1].isalpha() else datetime.fromisoformat(text)
    )


def prices(path: Path | None) -> list[np.ndarray]:
    if path is not None:
        return read_columns(path, symbol=label, date=day_of, price=positive)
    walks = np.random.default_rng(0).normal(0.005, 0.05, (3, 120)).cumsum(axis=1)
    return [np.repeat(["A", "B", "C"], 120), np.tile(np.arange(120), 3), np.exp(walks).ravel()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", nargs="?", type=Path)
    symbols, days, price = prices(parser.parse_args().path)
    names, share = np.unique(symbols, return_inverse=True)
    order = np.lexsort((days, share))
    finals, lows = oc.compute(*compound(share[order], oc.asarray(price[order])))
    for name, final, low in zip(names, finals, lows, strict=True):
        print(f"final and lowest value of {name}: {final:.6f} {low:.6f}")
