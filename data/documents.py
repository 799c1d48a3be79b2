"""The documents of an input file, in any format and compression."""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

from backports import zstd

from shardwright.data import records
from shardwright.data.archives import read_webdataset
from shardwright.data.inputs import InputFile
from shardwright.data.records import DECODING, EMPTY, Record, Unusable, checked, json_record, no_text, too_long
from shardwright.data.storage import open_stream
from shardwright.errors import UserError, missing_extra


def _text(stream: IO[bytes], field: str) -> Iterator[Record]:
    yield records.whole_text(stream)


def _json_lines(stream: IO[bytes], field: str) -> Iterator[Record]:
    lines, number = io.TextIOWrapper(stream, **DECODING), 0
    longest = 4 * records.LONGEST_DOCUMENT  # room for escapes and other fields
    while line := lines.readline(longest):
        number += 1
        if number == 1 and line.lstrip().startswith("["):
            raise OSError("it is a JSON array, and each line must be one object (`jq -c '.[]'` converts it)")
        if len(line) == longest:
            yield too_long(f"line {number}")
            while line and not line.endswith("\n"):
                line = lines.readline(longest)
        elif line.strip("\ufeff \t\n"):
            yield json_record(line, field, f"line {number}")


def _parquet(stream: IO[bytes], field: str) -> Iterator[Record]:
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
        columns = table.schema_arrow.names
        if field not in columns:
            raise OSError(f"it has no {field!r}, and its columns are {columns}: choose one as the text field")
        batches = table.iter_batches(batch_size=64, columns=[field], use_threads=False)
        for row, value in enumerate((value for batch in batches for value in values(batch[0])), 1):
            text, place = value.decode(**DECODING) if isinstance(value, bytes) else value, f"row {row}"
            yield checked(text, place) if isinstance(text, str) else no_text(field, columns, place)
    except ArrowException as error:
        raise OSError(error) from None


FORMATS: dict[str, Callable[[IO[bytes], str], Iterator[Record]]] = {
    "text": _text,
    "jsonl": _json_lines,
    "parquet": _parquet,
    "webdataset": read_webdataset,
}
_BY_SUFFIX = {".parquet": "parquet", ".tar": "webdataset"}
_BY_SUFFIX |= dict.fromkeys((".jsonl", ".ndjson", ".json", ".jsonlines"), "jsonl")


def _zstd(stream: IO[bytes]) -> Any:
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})  # as `zstd --long=31` needs


_COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".zst": _zstd,
    ".zstd": _zstd,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
_DAMAGE = (OSError, EOFError, zlib.error, zstd.ZstdError, lzma.LZMAError, tarfile.TarError)


def _suffixes(file: InputFile) -> tuple[str, str]:
    """The suffixes that name the format and the compression."""
    location = file.location.partition("?")[0] if file.location.startswith("http") else file.location
    path = PurePosixPath(location.lower())
    if path.suffix == ".tgz":
        return ".tar", ".gz"
    return (PurePosixPath(path.stem).suffix, path.suffix) if path.suffix in _COMPRESSIONS else (path.suffix, "")


@dataclass(frozen=True)
class Reader:
    """Unless `skip_bad` is set, only an empty document is dropped, and any other fault is an error."""

    text_field: str = "text"
    format: str | None = None  # of all files, whatever their suffixes
    skip_bad: bool = False

    def format_of(self, file: InputFile) -> str:
        return self.format or _BY_SUFFIX.get(_suffixes(file)[0], "text")

    def refuse_oversized(self, files: Iterable[InputFile]) -> None:
        """Fail now on what the sizes alone show, and not after hours of other files."""
        for file in files:
            if file.size > records.LONGEST_DOCUMENT and self.format_of(file) == "text":
                for _ in self.read(file):
                    pass

    def read(self, file: InputFile, known: int = 0) -> Iterator[tuple[Record, int]]:
        """Each document, or why it is dropped, with about how many bytes of the file have been read.

        The first `known` records raise no error: an earlier attempt has dealt with them.
        """
        kind, decompress = self.format_of(file), _COMPRESSIONS.get(_suffixes(file)[1])
        count = position = 0
        try:
            if decompress and not file.size:
                raise EOFError("it has no bytes, as after a failed download")
            with open_stream(file.location, file.size) as raw:
                for count, record in enumerate(
                    FORMATS[kind](decompress(raw) if decompress else raw, self.text_field), 1
                ):
                    if isinstance(record, Unusable):
                        record = self._dropped(file, record, is_known=count <= known)
                    elif kind == "text" and not self.format:
                        self._refuse_json_lines(file, record)
                    position = raw.tell()
                    yield record, position
        except _DAMAGE as error:
            place = f" after record {count:,}, near byte {position:,}" if count else ""
            raise UserError(
                f"cannot read {file.location} as {kind}{place}: {error}. Mend it, or leave it out."
            ) from None
        if not count:
            yield Unusable(EMPTY, file.location), file.size

    def _dropped(self, file: InputFile, record: Unusable, is_known: bool) -> Unusable:
        place = ", ".join(filter(None, [file.location, record.place]))
        if record.reason != EMPTY and not self.skip_bad and not is_known:
            raise UserError(
                f"{place} is {record.reason}. {record.advice} `prepare --skip-bad` drops and counts such documents."
            )
        return record._replace(place=place)

    def _refuse_json_lines(self, file: InputFile, text: str) -> None:
        if text.startswith("{") and isinstance(json_record(text.partition("\n")[0], self.text_field, ""), str):
            raise UserError(
                f"{file.location} is named as plain text, and starts as JSON Lines. Rename it to .jsonl, or say "
                "which it is with `prepare --format jsonl` or `--format text`."
            )
