"""The documents of an input file: plain text, JSON Lines, Parquet or a WebDataset shard."""

import gzip
import io
import json
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from backports import zstd

from shardwright.data.inputs import InputFile
from shardwright.data.storage import file_system, is_url
from shardwright.errors import UserError, missing_extra

# The tokenizer needs about a hundred times a document's size in memory.
LONGEST_DOCUMENT = 32_000_000
EMPTY, TOO_LONG = "empty", f"longer than {LONGEST_DOCUMENT // 10**6} MB"
NOT_TEXT, NOT_JSON, NO_TEXT = "not UTF-8 text", "not a JSON object", "without text"
# Invalid bytes become lone surrogates, so that they cost one document and not the rest of the file.
_DECODING: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape"}


class Unusable(NamedTuple):
    reason: str
    place: str = ""  # within the file
    advice: str = ""


Record = str | Unusable


def _checked(text: str, place: str) -> Record:
    if len(text) > LONGEST_DOCUMENT:
        return Unusable(TOO_LONG, place, "Split it into documents: one file, or one line of JSON, each.")
    try:
        text.encode()
    except UnicodeEncodeError:
        return Unusable(NOT_TEXT, place, "Save it as UTF-8.")
    return text if text and not text.isspace() else Unusable(EMPTY, place)


def _text(stream: IO[bytes], field: str, place: str = "") -> Iterator[Record]:
    text = io.TextIOWrapper(io.BytesIO(stream.read(2 * LONGEST_DOCUMENT)), **_DECODING).read()
    if stream.read(1):
        text = text.ljust(LONGEST_DOCUMENT + 1)
    # Binary files and UTF-16 can be valid UTF-8, but they hold zero bytes.
    yield Unusable(NOT_TEXT, place, "Save it as UTF-8.") if "\0" in text else _checked(text, place)


def _json_record(text: str, field: str, place: str) -> Record:
    try:
        value = json.loads(text.removeprefix("\ufeff"))  # joined files have a mark at each seam
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        if "\0" in text:
            return Unusable(NOT_TEXT, place, "Save it as UTF-8.")
        return Unusable(NOT_JSON, place, f'Each line must be one object, such as {{"{field}": "..."}}.')
    if not isinstance(value.get(field), str):
        return _no_text(field, list(value), place)
    return _checked(value[field], place)


def _no_text(field: str, fields: list[str], place: str) -> Unusable:
    advice = f"It has no string in {field!r}, and its fields are {fields}: choose one as the text field."
    return Unusable(NO_TEXT, place, advice)


def _json_lines(stream: IO[bytes], field: str) -> Iterator[Record]:
    lines, number = io.TextIOWrapper(stream, **_DECODING), 0
    while line := lines.readline(LONGEST_DOCUMENT + 1):
        number += 1
        if len(line) > LONGEST_DOCUMENT:
            yield _checked(line, f"line {number}")
            while line and not line.endswith("\n"):
                line = lines.readline(LONGEST_DOCUMENT)
        elif line.strip("\ufeff \t\n"):
            yield _json_record(line, field, f"line {number}")


def _parquet(stream: IO[bytes], field: str) -> Iterator[Record]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise missing_extra("Reading Parquet", "parquet", "pyarrow") from None
    try:
        table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns = table.schema_arrow.names
        if field not in columns:
            yield from (_no_text(field, columns, f"row {row + 1}") for row in range(table.metadata.num_rows))
            return
        batches = table.iter_batches(batch_size=64, columns=[field], use_threads=False)
        for row, text in enumerate((text for batch in batches for text in batch[0].to_pylist()), 1):
            yield (_checked(text, f"row {row}") if isinstance(text, str) else _no_text(field, columns, f"row {row}"))
    except (ArrowException, UnicodeDecodeError) as error:
        raise OSError(error) from None


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a cut or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from None


def _webdataset(stream: IO[bytes], field: str) -> Iterator[Record]:
    """Each `.txt` member of a sample is a document. Where it has none, each `.json` member is.

    WebDataset ends a key at its first dot, so `2401.1.txt` and `2401.2.txt` are one sample to it.
    """
    sample, has_text = None, True
    fallback: list[Record] = []

    def close_sample() -> list[Record]:
        return [] if has_text else fallback or [Unusable(NO_TEXT, f"sample {sample}", "It has no .txt or .json.")]

    archive: Any
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as archive:
        while member := archive.next():
            archive.members.clear()  # it would remember every one
            path = PurePosixPath(member.name)
            if member.isdir() or path.name.startswith("."):
                continue
            if (key := path.parent / path.name.partition(".")[0]) != sample:
                yield from close_sample()
                sample, has_text, fallback = key, False, []
            suffix, place = path.suffix.lower(), f"member {path}"
            if member.isfile() and suffix == ".txt":
                has_text = True
                yield from _text(archive.extractfile(member), field, place)
            elif member.isfile() and suffix == ".json" and not has_text:
                (text,) = _text(archive.extractfile(member), field, place)
                fallback.append(_json_record(text, field, place) if isinstance(text, str) else text)
        yield from close_sample()
        while rest := archive.fileobj.read(1 << 16):
            if any(rest):
                raise tarfile.ReadError("there is more data after the end of the archive")


class Format(NamedTuple):
    name: str
    read: Callable[[IO[bytes], str], Iterator[Record]]


_TEXT, _JSON_LINES = Format("text", _text), Format("JSON Lines", _json_lines)
_FORMATS = {
    ".jsonl": _JSON_LINES,
    ".ndjson": _JSON_LINES,
    ".json": _JSON_LINES,
    ".parquet": Format("Parquet", _parquet),
    ".tar": Format("WebDataset", _webdataset),
}
_COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
}


def _suffixes(file: InputFile) -> tuple[str, str]:
    """The suffixes that name the format and the compression."""
    location = file.location.partition("?")[0] if file.location.startswith("http") else file.location
    path = PurePosixPath(location.lower())
    if path.suffix == ".tgz":
        return ".tar", ".gz"
    return (PurePosixPath(path.stem).suffix, path.suffix) if path.suffix in _COMPRESSIONS else (path.suffix, "")


def format_of(file: InputFile) -> Format:
    return _FORMATS.get(_suffixes(file)[0], _TEXT)


def read_records(file: InputFile, field: str, skip_bad: bool, known: int = 0) -> Iterator[tuple[Record, int]]:
    """Each document, or why it is dropped, with about how many bytes of the file have been read.

    Unless `skip_bad` is set, only an empty document is dropped, and any other fault is an error. That
    does not hold for the first `known` records, which an earlier attempt has dealt with.
    """
    decompress = _COMPRESSIONS.get(_suffixes(file)[1], lambda stream: stream)
    try:
        with _open(file.location) as raw:
            for number, record in enumerate(format_of(file).read(decompress(raw), field)):
                if isinstance(record, Unusable):
                    record = record._replace(place=", ".join(filter(None, [file.location, record.place])))
                    if record.reason != EMPTY and not skip_bad and number >= known:
                        raise UserError(
                            f"{record.place} is {record.reason}. {record.advice} "
                            "`prepare --skip-bad` drops such documents and counts them."
                        )
                yield record, raw.tell()
    except (OSError, EOFError, zlib.error, zstd.ZstdError, tarfile.TarError) as error:
        raise UserError(
            f"cannot read {file.location} as {format_of(file).name}: {error}. Replace it, or leave it out."
        ) from None


def _open(location: str) -> IO[bytes]:
    if not is_url(location):
        return Path(location).open("rb")
    system, path = file_system(location)
    return system.open(path, "rb")
