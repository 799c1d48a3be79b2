"""From paths, folders, globs, brace ranges and URLs to a list of files, in one fixed order."""

import glob
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from braceexpand import braceexpand

from shardwright.data.rules import PRESENT_RULES, DataRules
from shardwright.data.storage import absolute, file_system, look_up, refuse_pointer_of
from shardwright.errors import TransientError, UserError
from shardwright.store.url_path import AnyPath
from shardwright.urls import is_url

_NOT_THE_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages"}
# These match file names in lower case: what describes a dataset, what holds its records, and what comes with those.
_DESCRIPTIONS = re.compile(
    r"(readme([-_]\w\w)?|licen[cs]e([-_]\w+)?|copying|notice|citation|changelog|datasheet|(md5|sha256)sums)"
    r"(\.(md|txt|rst|cff|bib))?|dataset_(infos?|dict)\.json|requirements\.txt"
)
_RECORDS = re.compile(r".*\.(jsonl?|ndjson|jsonlines|csv|tsv|parquet|tar|tgz)(\.(gz|zstd?|xz|bz2))?")
_BESIDE_RECORDS = re.compile(r".*\.(py|ipynb|sh|md|ya?ml|pdf|png|jpe?g|gif|svg)")


class InputFile(NamedTuple):
    """A file of raw input. Its fields are part of cache keys."""

    location: str
    size: int
    stamp: str  # This is a modification time or an ETag, which changes when the file is written.


def find_files(
    inputs: Sequence[str],
    outside: AnyPath | None = None,
    say: Callable[[str], None] | None = None,
    rules: DataRules = PRESENT_RULES,
) -> list[InputFile]:
    """List files that are to be read, as `list_files` does. Git LFS pointers are refused now, and not hours later."""
    files = list_files(inputs, outside, say if rules.skips_non_data_files else None)
    if rules.refuses_lfs_pointers:
        for file in files:
            refuse_pointer_of(file.location, file.size)
    return files


def list_files(
    inputs: Sequence[str], outside: AnyPath | None = None, say: Callable[[str], None] | None = None
) -> list[InputFile]:
    """List the files of the inputs in the order given, and those of one input sorted by path.

    Files under the folder `outside` are left out. Given a way to `say` so, a folder's files that are no data are too.
    """
    files = []
    for pattern in chain.from_iterable(map(_expand_braces, inputs)):
        list_matches = _remote_matches if is_url(pattern) else _local_matches
        matches = sorted(set(list_matches(absolute(pattern))))
        if not matches:
            raise UserError(f"there is no file at {pattern}. Check the path.")
        if outside:
            output = f"{absolute(str(outside))}/"
            matches = [file for file in matches if not file.location.startswith(output)]
            if not matches:
                raise UserError(f"{pattern} lies within {output}, where the output goes. Choose another folder for it.")
        files += _data_files(absolute(pattern), matches, say) if say else matches
    for location, count in Counter(file.location for file in files).most_common(1):
        if count > 1:
            raise UserError(f"the inputs name {location} twice. To repeat text, give it a weight in a blend.")
    return files


def refuse_missing(path: str) -> None:
    """Refuse a path, glob or brace range on disk that names no file. This is quick, since it lists nothing whole."""
    for pattern in _expand_braces(path):
        # NAME stands for NAME.bin with NAME.idx too.
        matches = (glob.iglob(pattern + suffix, recursive=True) for suffix in ("", ".idx"))  # noqa: PTH207
        if not (Path(pattern).exists() or Path(f"{pattern}.idx").exists() or any(chain.from_iterable(matches))):
            raise UserError(f"there is no file at {pattern}. Check the path.")


def _expand_braces(text: str) -> list[str]:
    try:
        return [text] if Path(text).exists() else list(braceexpand(text))
    except ValueError:  # The braces do not pair up.
        return [text]


def _data_files(folder: str, files: list[InputFile], say: Callable[[str], None]) -> list[InputFile]:
    """Return the files of a folder that hold data, and `say` which are left out.

    A folder of plain text loses only the README and the like at its top, since such files may be its very text.
    """
    if not all(file.location.startswith(f"{folder}/") for file in files):  # `folder` is a file or a glob.
        return files
    paths = {file: file.location[len(folder) + 1 :] for file in files}
    names = {file: path.rpartition("/")[2].lower() for file, path in paths.items()}
    descriptions = {file for file in files if _DESCRIPTIONS.fullmatch(names[file])}
    records = {file for file in files if _RECORDS.fullmatch(names[file])} - descriptions
    plain = set(files) - descriptions - records
    if sum(file.size for file in plain) < sum(file.size for file in records):
        beside = {file for file in plain if _BESIDE_RECORDS.fullmatch(names[file])}
        # Among other plain text, Markdown is text too.
        left_out = descriptions | {file for file in beside if beside == plain or not names[file].endswith(".md")}
    else:
        left_out = {file for file in descriptions if "/" not in paths[file]}
    if len(left_out) in (0, len(files)):
        return files
    listed = abridged(sorted(paths[file] for file in left_out))
    say(f"Left out of {folder}, as no data: {listed}. To read such a file, name it or give a glob.")
    return [file for file in files if file not in left_out]


def abridged(items: Sequence[object]) -> str:
    """Join the first ten items for a message, with an ellipsis if there are more."""
    listed = ", ".join(map(str, items[:10]))
    return f"{listed}, ..." if len(items) > 10 else listed


def standard_library() -> list[InputFile]:
    """List the default corpus: the source of the running interpreter's standard library, without its tests."""
    paths = _walk(Path(sysconfig.get_path("stdlib")), _NOT_THE_LIBRARY)
    return sorted(_describe(path) for path in paths if path.suffix == ".py" and "_sysconfig" not in path.name)


def _local_matches(pattern: str) -> Iterator[InputFile]:
    matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    for match in map(Path, matches):
        yield from map(_describe, _walk(match, set()) if match.is_dir() else [match])


def _walk(folder: Path, skipped: set[str]) -> Iterator[Path]:
    """Yield the files below a folder, except hidden ones and those below a name that is `skipped`."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and entry.name not in skipped:
                yield from _walk(Path(entry), skipped) if entry.is_dir() else [Path(entry)]


def _describe(path: Path) -> InputFile:
    status = path.stat()
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Input is read more than once: save it to a file first.")
    return InputFile(str(path), status.st_size, str(status.st_mtime_ns))


def _remote_matches(pattern: str) -> Iterator[InputFile]:
    """Yield the files that a URL names, which may be a folder or a glob unless it is of a web server."""
    system, path = file_system(pattern)
    if pattern.startswith("http"):  # HTTP has no listings, and there "?" starts a query.
        if info := look_up(pattern):
            yield InputFile(pattern, info["size"], f"{info.get('ETag')} {info.get('Last-Modified')}")
        return
    try:
        infos: dict[str, Any] = {}
        for match, info in system.glob(path, detail=True).items():
            below = system.find(match, detail=True) if info["type"] == "directory" else {match: info}
            infos |= {name: info for name, info in below.items() if "/." not in name[len(match) :]}
    except Exception as error:  # Every file system has its own classes of errors.
        raise TransientError(f"cannot list {pattern}: {error}. Check the address and your credentials.") from None
    for name, info in infos.items():
        if not name.endswith("/"):
            stamp = info.get("ETag") or info.get("etag") or info.get("mtime", "")
            yield InputFile(system.unstrip_protocol(name), info["size"], str(stamp))
