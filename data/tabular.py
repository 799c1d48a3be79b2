"""JSON, CSV and Parquet files, as rows. An `OSError` says why one is unreadable."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from shardwright.data import records
from shardwright.data.records import DECODING, Row, Unusable, json_row, spelling_of, too_long
from shardwright.errors import missing_extra

_BLANK = re.compile(r"\s*")
_AFTER_ITEM = re.compile(r"\s*([,\]])")
_CHARACTERS_AT_ONCE = 1 << 20
_DELIMITERS = ",;\t|"
_LINES_TO_HEADER = 20
_WHICH_TSV = "Say which with `prepare --format tsv` or `--format plain-tsv`."


class _Header(NamedTuple):
    columns: list[str]
    delimiter: str
    last_line: int  # Lines are counted from 1.


def _longest_record() -> int:
    return 4 * records.LONGEST_DOCUMENT  # The factor leaves room for escapes and other fields.


def read_json(stream: IO[bytes]) -> Iterator[Row | Unusable]:
    """Read a file with an object on each line, or with one array of objects."""
    lines = io.TextIOWrapper(stream, **DECODING)
    longest = _longest_record()
    number = 0
    is_first = True
    while line := lines.readline(longest):
        number += 1
        if not line.strip("\ufeff \t\n"):
            continue
        if is_first and line.lstrip().startswith("["):
            yield from _array(line.lstrip()[1:], lines)
        elif len(line) == longest:
            yield too_long(f"line {number}")
            while line and not line.endswith("\n"):
                line = lines.readline(longest)
        else:
            yield json_row(line, f"line {number}")
        is_first = False


def _array(text: str, rest: IO[str]) -> Iterator[Row | Unusable]:
    """Stream the items of a JSON array. `text` is what has been read after the opening bracket."""
    decode = json.JSONDecoder().raw_decode
    position = 0
    number = 0
    is_closed = False
    while not is_closed:
        start = _BLANK.match(text, position).end()  # type: ignore[union-attr]
        is_empty_array = not number and text.startswith("]", start)
        try:
            end = start if is_empty_array else decode(text, start)[1]
            closing = _AFTER_ITEM.match(text, end)
        except (ValueError, RecursionError):
            closing = None
        if closing:
            number += 1
            position = closing.end()
            is_closed = closing[1] == "]"
            if not is_empty_array:
                yield json_row(text[start:end], f"item {number}")
            continue
        # The item may only be incomplete, so at least as much again is read.
        pending = len(text) - position
        more = rest.read(max(pending, _CHARACTERS_AT_ONCE)) if pending < _longest_record() else ""
        if not more:
            raise OSError(f"item {number + 1} of its JSON array is damaged, cut off or too long")
        text = text[position:] + more
        position = 0
    if text[position:].strip() or any(line.strip() for line in rest):
        raise OSError("there is more after the end of its JSON array. It must be one array, or an object on each line")


def read_csv(
    stream: IO[bytes], names: Sequence[str], delimiter: str, has_quotes: bool = True, is_certain: bool = True
) -> Iterator[Row | Unusable]:
    """Read the rows below the header. The header has one of `names`, and shows whether `delimiter` is the file's.

    Unless the caller `is_certain` that quotes are not just text, a quoted value that looks like several rows is
    refused.
    """
    csv.field_size_limit(_longest_record())
    quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    if has_quotes:
        advice = 'A value with a delimiter, a line break or a " must be quoted, with "" for ".'
    else:
        advice = "A value may have no tab or line break."
    if not is_certain:
        advice += " If quotes are just text in it, give `prepare --format plain-tsv`."

    file = io.TextIOWrapper(stream, **DECODING)
    head = list(islice(file, _LINES_TO_HEADER))
    if not "".join(head).strip():
        head += islice(filter(str.strip, file), 1)
        if not "".join(head).strip():
            return
    try:
        columns, delimiter, header_end = _find_header(head, names, delimiter, quoting)
    except csv.Error as error:
        raise OSError(f"{error} in its first lines. {advice[:-1]}") from None
    reader = csv.reader(chain(head[header_end:], file), delimiter=delimiter, quoting=quoting, strict=True)
    try:
        for values in filter(None, reader):
            place = f"line {header_end + reader.line_num}"
            lines = [] if is_certain or len(columns) == 1 else delimiter.join(values).split("\n")
            if len(lines) > 1 and all(line.count(delimiter) == len(columns) - 1 for line in lines):
                yield Unusable("one quoted row, or several plain ones", place, _WHICH_TSV)
            elif len(values) == len(columns):
                yield Row(dict(zip(columns, values, strict=True)), place, is_all_text=True)
            elif "".join(values).strip():
                yield Unusable(f"not a row of {len(columns)} column(s)", place, advice)
    except csv.Error as error:
        raise OSError(f"{error} in line {header_end + reader.line_num}. {advice[:-1]}") from None


def _find_header(head: list[str], names: Sequence[str], usual_delimiter: str, quoting: Any) -> _Header:
    """Find the header in a file's first lines, trying every delimiter."""
    candidates = []
    first_rows = []  # This gets the first row as each delimiter splits it.
    for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS):
        reader = csv.reader(head, delimiter=delimiter, quoting=quoting)
        above: list[list[str]] = []
        for values in reader:
            columns = [value.strip() for value in values]
            if any(spelling_of(name, columns) for name in names) and _may_lie_above(above, values):
                candidates.append(_Header(columns, delimiter, reader.line_num))
            above.append(values)
        first_rows.append([value.strip() for value in next(filter(_has_text, above), [])])
    if "\0" in "".join(first_rows[0]):
        raise OSError("it has zero bytes, as binary and UTF-16 files do. Save it as UTF-8")
    if not candidates:
        raise _no_column(names, max(first_rows, key=len))

    def may_be_a_title(header: _Header) -> bool:
        """Tell whether this is one word, such as "Text", that is not exactly one of the names."""
        return len(header.columns) == 1 and header.columns[0] not in names

    header = min(candidates, key=lambda candidate: (may_be_a_title(candidate), candidate.last_line))
    for name in names:
        if header.columns.count(spelling_of(name, header.columns) or name) > 1:
            raise OSError(f"it has several columns named {name!r}. Rename all but one")
    return header


def _may_lie_above(rows: list[list[str]], header: list[str]) -> bool:
    """Tell whether these rows are titles, and not a table in which a value happens to be a column's name."""
    if not rows or not _has_text(rows[-1]):
        return True
    if len(header) == 1:  # Only a blank line tells a title from a value.
        return False

    def is_prose(row: list[str]) -> bool:
        """Tell whether the row has a space after each comma, as a sentence does."""
        return all(value.startswith(" ") for value in row[1:])

    return all(
        len(row) < len(header) or not _has_text(row[1:]) or (is_prose(row) and not is_prose(header)) for row in rows
    )


def _has_text(values: list[str]) -> bool:
    return any(value.strip() for value in values)


def read_parquet(stream: IO[bytes], names: Sequence[str]) -> Iterator[Row | Unusable]:
    """Read the columns of a Parquet file that have one of `names`."""
    try:
        from pyarrow import ArrowException, large_binary, parquet
    except ImportError:
        raise missing_extra("Reading Parquet", "parquet", "pyarrow") from None

    def values(column: Any) -> list[Any]:
        try:
            return column.to_pylist()
        except UnicodeDecodeError:
            return column.cast(large_binary()).to_pylist()

    try:
        table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        spellings = [spelling_of(name, table.schema_arrow.names) for name in names]
        columns = [column for column in spellings if column]
        if not columns:
            raise _no_column(names, table.schema_arrow.names)
        number = 0
        for batch in table.iter_batches(batch_size=64, columns=columns, use_threads=False):
            for row in zip(*(values(batch[name]) for name in columns), strict=True):
                number += 1
                yield Row(dict(zip(columns, map(_as_in_json, row), strict=True)), f"row {number}")
    except ArrowException as error:
        raise OSError(error) from None


def _as_in_json(value: Any) -> Any:
    """Convert a Parquet value to what JSON would hold: bytes become text, and objects lose their null fields.

    Parquet gives an object the fields of all objects in its column, with null for those that it lacks.
    """
    if isinstance(value, dict):
        return {key: _as_in_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_in_json(item) for item in value]
    return value.decode(**DECODING) if isinstance(value, bytes) else value


def _no_column(names: Sequence[str], columns: list[str]) -> OSError:
    if len(names) == 1:
        return OSError(f"it has no {names[0]!r}, and its columns are {columns}: choose one as the text field")
    return OSError(f"its columns are {columns}, and none of {', '.join(names)}")
