"""The largest matrix that a file may claim to hold."""

from outcore.base.errors import FormatError
from outcore.base.regions import Shape

MOST_ROWS = 2**36
MOST_COLUMNS = 2**40
# No deflate stream expands further, so a file's size bounds what it can hold.
DEFLATE_RATIO = 1032


def check_matrix_shape(shape: Shape, where: str) -> None:
    if len(shape) != 2:
        raise FormatError(
            f"{where}: the shape is {shape}, and sparse data must be a matrix; reshape it to two "
            "dimensions and write it again"
        )
    if not (0 <= shape[0] <= MOST_ROWS and 0 <= shape[1] <= MOST_COLUMNS):
        raise FormatError(
            f"{where}: the shape is {shape[0]} x {shape[1]}, and outcore reads from 0 to 2**36 "
            "rows and 2**40 columns; check the header"
        )
