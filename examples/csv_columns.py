"""The examples' CSV reader."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def read_columns(path: Path, **parsers: Callable[[str], Any]) -> list[np.ndarray]:
    """The named columns, each cell through its parser. Exits with the line of a bad cell."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"{path}: {error}; give a CSV file in UTF-8") from None
    for delimiter in ",;\t|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            header = [cell.strip().lower() for cell in cells]
            if all(name.lower() in header for name in parsers):
                return _parsed(path, reader, header, parsers)
    raise SystemExit(f"{path}: no line names the columns {', '.join(parsers)}; add a header")


def _parsed(
    path: Path, reader: Any, header: list[str], parsers: dict[str, Any]
) -> list[np.ndarray]:
    columns: dict[str, list[Any]] = {name: [] for name in parsers}
    for cells in filter(lambda cells: "".join(cells).strip(), reader):
        place = f"{path}, line {reader.line_num}"
        if "".join(cells[len(header) :]).strip():
            raise SystemExit(f"{place}: more cells than columns; write decimals with a point")
        row = dict(zip(header, cells, strict=False))
        for name, parse in parsers.items():
            cell = row.get(name.lower(), "").strip()
            try:
                columns[name].append(parse(cell))
            except ValueError as error:
                raise SystemExit(f"{place}: {name} is {cell!r}; mend it ({error})") from None
    if not all(columns.values()):
        raise SystemExit(f"{path}: there are no rows below the header")
    return [np.array(column) for column in columns.values()]


def label(cell: str) -> str:
    if not cell:
        raise ValueError("every row needs one")
    return cell


def positive(cell: str) -> float:
    if not 0 < float(cell) < np.inf:
        raise ValueError("give a number above 0")
    return float(cell)
