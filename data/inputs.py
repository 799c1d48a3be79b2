"""From paths, folders, globs, brace ranges and URLs to a list of files, in one fixed order."""

import glob
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from braceexpand import braceexpand

from shardwright.data.storage import absolute, file_system, is_url, look_up
from shardwright.errors import TransientError, UserError

_NOT_THE_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages"}
# By their names in lower case: files that describe a dataset, those that hold its records, and others beside those.
_ABOUT = re.compile(
    r"(readme([-_]\w\w)?|licen[cs]e([-_]\w+)?|copying|notice|citation|changelog|datasheet|(md5|sha256)sums)"
    r"(\.(md|txt|rst|cff|bib))?|dataset_(infos?|dict)\.json|requirements\.txt"
)
_RECORDS = re.compile(r".*\.(jsonl?|ndjson|jsonlines|csv|tsv|parquet|tar|tgz)(\.(gz|zstd?|xz|bz2))?")
_BESIDE_RECORDS = re.compile(r".*\.(py|ipynb|sh|md|ya?ml|pdf|png|jpe?g|gif|svg)")


class InputFile(NamedTuple):
    location: str
    size: int
    stamp: str  # changes when the file is written


def find_files(
    inputs: Sequence[str], outside: Path | None = None, say: Callable[[str], None] | None = None
) -> list[InputFile]:
    """The inputs in the order given, each one's files sorted by path. Those under `outside` are left out.

    Given a way to `say` so, it also leaves out the files of a folder that are no data.
    """
    files, output = [], f"{absolute(str(outside))}/" if outside else "\0"
    for text in inputs:
        try:
            patterns = [text] if Path(text).exists() else list(braceexpand(text))
        except ValueError:  # the braces do not pair up
            patterns = [text]
        for pattern in patterns:
            found = sorted(set((_remote if is_url(pattern) else _local)(absolute(pattern))))
            if not found:
                raise UserError(f"there is no file at {pattern}. Check the path.")
            found = [file for file in found if not file.location.startswith(output)]
            if not found:
                raise UserError(f"{pattern} lies within {output}, where the output goes. Choose another folder for it.")
            files += _data_of(absolute(pattern), found, say) if say else found
    for location, count in Counter(file.location for file in files).most_common(1):
        if count > 1:
            raise UserError(f"the inputs name {location} twice. To repeat text, give it a weight in a blend.")
    return files


def _data_of(folder: str, files: list[InputFile], say: Callable[[str], None]) -> list[InputFile]:
    """In a folder of plain text only the top's README and the like go, since such files may be its very text."""
    if not all(file.location.startswith(f"{folder}/") for file in files):  # it is a file or a glob
        return files
    paths = {file: file.location[len(folder) + 1 :] for file in files}
    names = {file: path.rpartition("/")[2].lower() for file, path in paths.items()}
    about = {file for file in files if _ABOUT.fullmatch(names[file])}
    records = {file for file in files if _RECORDS.fullmatch(names[file])} - about
    others = set(files) - about - records
    if sum(file.size for file in others) < sum(file.size for file in records):
        beside = {file for file in others if _BESIDE_RECORDS.fullmatch(names[file])}
        # Among other plain text, Markdown is text too.
        left_out = about | {file for file in beside if beside == others or not names[file].endswith(".md")}
    else:
        left_out = {file for file in about if "/" not in paths[file]}
    if len(left_out) in (0, len(files)):
        return files
    listed = ", ".join(sorted(paths[file] for file in left_out)[:10]) + ", ..." * (len(left_out) > 10)
    say(f"Left out of {folder}, as no data: {listed}. To read such a file, name it or give a glob.")
    return [file for file in files if file not in left_out]


def standard_library() -> list[InputFile]:
    """The default corpus: the source of the running interpreter's standard library, without its tests."""
    paths = _walk(Path(sysconfig.get_path("stdlib")), _NOT_THE_LIBRARY)
    return sorted(_describe(path) for path in paths if path.suffix == ".py" and "_sysconfig" not in path.name)


def _local(pattern: str) -> Iterator[InputFile]:
    matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    for match in map(Path, matches):
        yield from map(_describe, _walk(match, set()) if match.is_dir() else [match])


def _walk(folder: Path, skipped: set[str]) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and entry.name not in skipped:
                yield from _walk(Path(entry), skipped) if entry.is_dir() else [Path(entry)]


def _describe(path: Path) -> InputFile:
    status = path.stat()
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Input is read more than once: save it to a file first.")
    return InputFile(str(path), status.st_size, str(status.st_mtime_ns))


def _remote(pattern: str) -> Iterator[InputFile]:
    system, path = file_system(pattern)
    if pattern.startswith("http"):  # it has no listings, and "?" starts a query
        if info := look_up(pattern):
            yield InputFile(pattern, info["size"], f"{info.get('ETag')} {info.get('Last-Modified')}")
        return
    try:
        found: dict[str, Any] = {}
        for match, info in system.glob(path, detail=True).items():
            below = system.find(match, detail=True) if info["type"] == "directory" else {match: info}
            found |= {name: info for name, info in below.items() if "/." not in name[len(match) :]}
    except Exception as error:  # each file system has its own classes
        raise TransientError(f"cannot list {pattern}: {error}. Check the address and your credentials.") from None
    for name, info in found.items():
        if not name.endswith("/"):
            stamp = info.get("ETag") or info.get("etag") or info.get("mtime", "")
            yield InputFile(system.unstrip_protocol(name), info["size"], str(stamp))
