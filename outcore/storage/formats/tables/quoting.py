"""Cutting delimited text into blocks of whole rows, in which every quote has one meaning.

Arrow lets any later quote, or the end of the file, close a cell. A stray quote would then swallow
the rows after it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from outcore.base.errors import FormatError
from outcore.storage.files.location import Location
from outcore.storage.formats.tables.header import Header, open_text, read_line

QUOTED = re.compile(r'(?:"[^"]*+")+')
_REQUOTE = "put quotes around its whole cell and double those inside"
_WITH_BACKSLASHES = re.compile(r'"(?:[^"\\]++|\\.)*"', re.DOTALL)


class TextRows(NamedTuple):
    """Whole rows, with a character for each byte, and the number of their first line."""

    text: str
    line: int

    def find_line(self, position: int) -> int:
        """Return the number of the line that has the character at `position`."""
        return self.line + (
            self.text.count("\n", 0, position) or self.text.count("\r", 0, position)
        )


def read_blocks(file: Location, header: Header, size: int, most: int) -> Iterator[TextRows]:
    """Yield the rows in blocks of about `size` bytes. One row may have up to `most`."""
    with open_text(file) as stream:
        stream.read(header.size)
        quotes, line = _Quotes(file, header, stream, most), header.lines + 1
        while text := stream.read(size):
            block = TextRows(text + read_line(file, stream, most), line)
            if '"' in block.text:
                block = quotes.standardize(block)
            yield block
            line = block.find_line(len(block.text))


class _Quotes:
    def __init__(self, file: Location, header: Header, stream: TextIO, most: int) -> None:
        self.file, self.header, self.stream, self.most = file, header, stream, most
        self.ends = ends = header.delimiter + "\r\n"
        inside = '[^"\t]' if header.delimiter == "\t" else '[^"]'
        self.standard = re.compile(rf'(?:[^"]*+(?<![^{ends}])(?:"{inside}*+")+(?![^{ends}]))*')
        self.spaces = "" if header.delimiter == " " else " "
        self.end = re.compile(rf"{' *' * len(self.spaces)}(?![^{ends}])")
        self.rest = re.compile(rf"[^{ends}]*")

    def standardize(self, block: TextRows) -> TextRows:
        """Read on until no quote is open, and rewrite the cells that are not as in RFC 4180."""
        pieces, done, at = list[str](), 0, 0
        while (at := block.text.find('"', _find_end(self.standard, block.text, at))) >= 0:
            start = at
            while start and block.text[start - 1] in self.spaces:
                start -= 1
            if start and block.text[start - 1] not in self.ends:
                at += 1  # Inside a bare cell, a quote is an ordinary character.
            elif cell := self._read_cell(block, at):
                pieces += block.text[done:start], cell[0]
                done = at = cell[1]
            else:
                block, at = self._read_on(block, at), start
        return block._replace(text="".join([*pieces, block.text[done:]]))

    def _read_cell(self, block: TextRows, at: int) -> tuple[str, int] | None:
        """Return the cell that opens `at` a quote, and its end, or None if it is still open."""
        text, stop = block.text, _find_end(QUOTED, block.text, at)
        is_open = stop == at or text.startswith('"', stop)
        if not is_open and (end := self.end.match(text, stop)):
            cell = text[at:stop]
            lines, tabs = cell.count("\n"), len(self.header.names) - 1
            # Many writers of TSV never quote, and these lines would be whole rows.
            is_ambiguous = self.header.delimiter == "\t" and not self.header.quotes_text
            if is_ambiguous and cell.count("\t") == lines * tabs > 0:
                problem = "may open one cell, or stand in one of several rows"
                raise self._explain(block, at, problem, "quote the header's names if it opens one")
            return cell, end.end()
        # R and Spark put a backslash before a quote inside a cell.
        escaped = text[at : _find_end(_WITH_BACKSLASHES, text, at)]
        if '\\"' in escaped and (end := self.end.match(text, at + len(escaped))):
            return quote(re.sub(r'\\(["\\])', r"\1", escaped[1:-1])), end.end()
        if is_open:
            return None
        # A writer that never quotes may begin a cell with a quotation.
        if stop <= (rest := _find_end(self.rest, text, at)):
            return quote(text[at:rest]), rest
        raise self._explain(block, at, f"closes inside a cell, in line {block.find_line(stop)}")

    def _read_on(self, block: TextRows, at: int) -> TextRows:
        """Add lines up to the next that has a quote which is not doubled."""
        lines, size, line = [block.text], len(block.text) - at, ""
        while '"' not in line.replace('""', ""):
            if size > self.most:
                problem = f"is not closed within the {self.most:,} bytes that the budget allows"
                raise self._explain(block, at, problem)
            if not (line := read_line(self.file, self.stream, self.most)):
                raise self._explain(block, at, "is never closed")
            lines.append(line)
            size += len(line)
        return block._replace(text="".join(lines))

    def _explain(
        self, block: TextRows, at: int, problem: str, remedy: str = _REQUOTE
    ) -> FormatError:
        shown = block.text[at : at + 40].encode("latin-1").decode(errors="replace")
        return FormatError(
            f"{self.file}: the quote in line {block.find_line(at)}, at {shown!r}, {problem}; "
            f"remove it, or {remedy}"
        )


def _find_end(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def quote(text: str) -> str:
    """Return text as a quoted cell."""
    return '"' + text.replace('"', '""') + '"'
