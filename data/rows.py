"""The one reader of records with fields, in any format and compression: for documents, conversations and tasks."""

import bz2
import gzip
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any

from backports import zstd

from shardwright.data.archives import read_webdataset
from shardwright.data.inputs import InputFile
from shardwright.data.records import Row, Unusable
from shardwright.data.storage import open_stream
from shardwright.data.tabular import read_csv, read_json, read_parquet
from shardwright.errors import UserError

# A reader gets the names of the fields that its caller looks at.
_READERS: dict[str, Callable[[IO[bytes], Sequence[str]], Iterator[Row | Unusable]]] = {
    "jsonl": lambda stream, names: read_json(stream),
    "csv": partial(read_csv, delimiter=","),
    "tsv": partial(read_csv, delimiter="\t"),
    "plain-tsv": partial(read_csv, delimiter="\t", has_quotes=False),
    "parquet": read_parquet,
    "webdataset": read_webdataset,
}
ROW_FORMATS = tuple(_READERS)
_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".tar": "webdataset"}
_BY_SUFFIX |= dict.fromkeys((".jsonl", ".ndjson", ".json", ".jsonlines"), "jsonl")


def _zstd(stream: IO[bytes]) -> Any:
    # Files from `zstd --long=31` need this window size.
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".zst": _zstd,
    ".zstd": _zstd,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
DAMAGE = (OSError, EOFError, zlib.error, zstd.ZstdError, lzma.LZMAError, tarfile.TarError)


def _suffixes(file: InputFile) -> tuple[str, str]:
    """Return the suffixes that name the file's format and its compression."""
    location = file.location.partition("?")[0] if file.location.startswith("http") else file.location
    path = PurePosixPath(location.lower())
    if path.suffix == ".tgz":
        return ".tar", ".gz"
    return (PurePosixPath(path.stem).suffix, path.suffix) if path.suffix in COMPRESSIONS else (path.suffix, "")


def named_format(file: InputFile) -> str | None:
    """Return the format of records that the file's suffix names, if it names one."""
    return _BY_SUFFIX.get(_suffixes(file)[0])


def decompressed(raw: IO[bytes], file: InputFile) -> IO[bytes]:
    """Wrap a file's stream in the decompressor that its suffix names, if it names one."""
    decompress = COMPRESSIONS.get(_suffixes(file)[1])
    if decompress and not file.size:
        raise EOFError("it has no bytes, as after a failed download")
    return decompress(raw) if decompress else raw


def rows_in(stream: IO[bytes], kind: str, names: Sequence[str], is_chosen: bool = False) -> Iterator[Row | Unusable]:
    """Read a stream of that format. `is_chosen` says that the user has named the format, and not only a suffix."""
    if kind == "tsv" and not is_chosen:
        return read_csv(stream, names, "\t", is_certain=False)
    return _READERS[kind](stream, names)


def read_rows(file: InputFile, names: Sequence[str]) -> Iterator[Row | Unusable]:
    """Read a file that can only hold records. It is JSON unless its suffix names another format."""
    kind = named_format(file) or "jsonl"
    try:
        with open_stream(file.location, file.size) as raw:
            for row in rows_in(decompressed(raw, file), kind, names):
                is_blank = isinstance(row, Row) and row.is_all_text and not "".join(row.fields.values()).strip()
                if not is_blank:  # Spreadsheets export their empty rows.
                    yield row
    except DAMAGE as error:
        raise UserError(f"cannot read {file.location} as {kind}: {error}. Mend it, or leave it out.") from None
