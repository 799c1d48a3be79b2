"""The records of a WebDataset shard. Only `.txt` and `.json` members are ever decoded.

WebDataset's own reader ends a key at its first dot, which merges `2401.1.txt` and `2401.2.txt`, and it takes a
shard that is cut at a header for a shorter one. So this reads the tar itself.
"""

import itertools
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from shardwright.data.records import NO_TEXT, Row, Unusable, json_row, whole_text

_MOST_FIELDS = 64  # At most this many members are searched for a sample's key.


class _Sample(NamedTuple):
    stem: PurePosixPath  # This is the path of the sample's members, without the last suffix.
    record: Row | Unusable


class _StrictHeader(tarfile.TarInfo):
    """A tar header that raises if it is cut or damaged. tarfile would take it for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset} of the archive") from None


def read_webdataset(stream: IO[bytes], names: Sequence[str]) -> Iterator[Row | Unusable]:
    """Yield a row for each sample of a shard. `names` are the fields that the caller looks at.

    A dot in a name starts a sample's further field if the part before it is a key too. Otherwise it is part of the key.
    """
    for key, related in itertools.groupby(_samples(stream, names), lambda sample: _before_any_dot(sample.stem)):
        head = list(itertools.islice(related, _MOST_FIELDS))
        has_fields = any(sample.stem == key for sample in head)
        for stem, record in itertools.chain(head, related):
            if stem == key or not has_fields:
                yield record
            elif isinstance(record, Row) and any(isinstance(record.get(name), str | list) for name in names):
                advice = f"It may be a document, or a further field of sample {key}. Rename it if it is a document."
                yield Unusable("ambiguous", f"member {stem}.*", advice)


def _before_any_dot(stem: PurePosixPath) -> PurePosixPath:
    return stem.with_name(stem.name.partition(".")[0])


def _samples(stream: IO[bytes], names: Sequence[str]) -> Iterator[_Sample]:
    """Yield the `.txt`, or else the `.json`, of each run of members that differ only in their last suffix.

    A `.txt` is the value of one field, so it serves only a caller that has asked for one.
    """
    suffixes = (".txt", ".json") if len(names) == 1 else (".json",)
    advice = f"It has no {' or '.join(suffixes)}. Unpack an archive of other files."
    archive: Any
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as archive:
        for stem, group in itertools.groupby(_members(archive), _stem_of):
            by_suffix: dict[str, list[Row | Unusable]] = {suffix: [] for suffix in suffixes}
            for member in group:
                suffix = PurePosixPath(member.name).suffix.lower()
                if suffix in by_suffix:
                    by_suffix[suffix].append(_read_member(archive, member, names[0] if suffix == ".txt" else None))
            for record in by_suffix.get(".txt") or by_suffix[".json"] or [Unusable(NO_TEXT, f"sample {stem}", advice)]:
                yield _Sample(stem, record)
        while rest := archive.fileobj.read(1 << 16):
            if any(rest):
                raise tarfile.ReadError("there is more data after the end of the archive")


def _stem_of(member: tarfile.TarInfo) -> PurePosixPath:
    return PurePosixPath(member.name).with_suffix("")


def _members(archive: Any) -> Iterator[tarfile.TarInfo]:
    """Yield the archive's members, except folders and hidden files."""
    while member := archive.next():
        archive.members.clear()  # tarfile would keep every member in memory.
        if not member.isdir() and not PurePosixPath(member.name).name.startswith("."):
            yield member


def _read_member(archive: Any, member: tarfile.TarInfo, text_field: str | None) -> Row | Unusable:
    """Read a member as the value of `text_field`, or as a JSON object if that is None."""
    place = f"member {member.name}"
    if not member.isfile():
        return Unusable("a link", place, "Make the archive with tar's --dereference and --hard-dereference.")
    text = whole_text(archive.extractfile(member), place)
    if isinstance(text, Unusable):
        return text
    return Row({text_field: text}, place) if text_field else json_row(text, place)
