"""The input as a stream of lines, whatever kind of file it is."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from forerun.errors import ForerunError, needs_extra
from forerun.tools.batch.lines import Line, read_lines
from forerun.tools.batch.tables.delimited import read_delimited
from forerun.tools.batch.tables.template import Template

_DELIMITED, _PARQUET = (".csv", ".tsv"), (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


@dataclass(frozen=True)
class Source:
    path: Path
    template: Template | None = None

    def lines(self, warn: Callable[[str], object] = lambda _: None) -> Iterator[Line]:
        """Each call reads the file anew, its header too, so that any change to it shows."""
        path, names = self.path, self.template.names if self.template else None
        if (suffix := path.suffix.lower()) in _WORKBOOKS:
            raise ForerunError(f'{path} is a workbook; save its sheet as "CSV UTF-8".')
        if suffix in _DELIMITED:
            return read_delimited(path, names or ["prompt"], warn)
        if suffix in _PARQUET:
            with needs_extra("parquet", "A Parquet file"):
                from forerun.tools.batch.tables.parquet import read_parquet
            return read_parquet(path, names)
        return (replace(line, is_row=True) for line in read_lines(path)) if names else read_lines(path)


def require_output_name(output: Path, source: Path) -> None:
    """Whoever gives a table and names another expects one, and would find out only after the job."""
    if {output.suffix.lower(), source.suffix.lower()} <= {*_DELIMITED, *_PARQUET, *_WORKBOOKS}:
        raise ForerunError(f"The output is JSONL, not a table; give -o {output.with_suffix('.jsonl')}.")


class Cursor:
    """Finds lines by their indices. A table has no place to seek to, so it reads on from the last one."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lines: Iterator[Line] | None = None
        self._next = 0

    def read(self, indices: Iterable[int]) -> Iterator[Line]:
        """A line past the end of the file is left out."""
        for index in indices:
            if self._lines is None or index < self._next:
                self._lines, self._next = self._source.lines(), 0
            yield from islice(self._lines, index - self._next, index - self._next + 1)
            self._next = index + 1
