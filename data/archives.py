"""The records of a WebDataset shard. Only `.txt` and `.json` members are ever decoded.

WebDataset's own reader ends a key at its first dot, which merges `2401.1.txt` and `2401.2.txt`, and it takes a
shard that is cut at a header for a shorter one. So this reads the tar itself.
"""

import itertools
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import IO, Any

from shardwright.data.records import NO_TEXT, Row, Unusable, json_row, whole_text

_MOST_FIELDS = 64  # of one sample


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a cut or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset} of the archive") from None


def read_webdataset(stream: IO[bytes], names: Sequence[str]) -> Iterator[Row | Unusable]:
    """A dot in a name starts a sample's further field if the part before it is a key too. Else it is in the key."""
    for key, related in itertools.groupby(_by_stem(stream, names), lambda pair: _before_any_dot(pair[0])):
        head = list(itertools.islice(related, _MOST_FIELDS))
        has_fields = any(stem == key for stem, _ in head)
        for stem, record in itertools.chain(head, related):
            if stem == key or not has_fields:
                yield record
            elif isinstance(record, Row) and any(isinstance(record.get(name), str | list) for name in names):
                advice = f"It may be a document, or a further field of sample {key}. Rename it if it is a document."
                yield Unusable("ambiguous", f"member {stem}.*", advice)


def _before_any_dot(stem: PurePosixPath) -> PurePosixPath:
    return stem.with_name(stem.name.partition(".")[0])


def _by_stem(stream: IO[bytes], names: Sequence[str]) -> Iterator[tuple[PurePosixPath, Row | Unusable]]:
    """For each run of members that differ only in their last suffix: the `.txt`, or else the `.json`.

    A `.txt` is the value of one field, so it serves only a caller that has asked for one.
    """
    suffixes = (".txt", ".json") if len(names) == 1 else (".json",)
    advice = f"It has no {' or '.join(suffixes)}. Unpack an archive of other files."
    archive: Any
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as archive:
        members = ((PurePosixPath(member.name), member) for member in _members(archive))
        for stem, group in itertools.groupby(members, lambda pair: pair[0].with_suffix("")):
            found: dict[str, list[Row | Unusable]] = {suffix: [] for suffix in suffixes}
            for path, member in group:
                if (suffix := path.suffix.lower()) in found:
                    found[suffix].append(_read_member(archive, member, names[0] if suffix == ".txt" else None))
            nothing = Unusable(NO_TEXT, f"sample {stem}", advice)
            yield from ((stem, record) for record in found.get(".txt") or found[".json"] or [nothing])
        while rest := archive.fileobj.read(1 << 16):
            if any(rest):
                raise tarfile.ReadError("there is more data after the end of the archive")


def _members(archive: Any) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        archive.members.clear()  # it would remember every one
        if not member.isdir() and not PurePosixPath(member.name).name.startswith("."):
            yield member


def _read_member(archive: Any, member: tarfile.TarInfo, text_field: str | None) -> Row | Unusable:
    """The member is JSON, unless it is the value of `text_field`."""
    place = f"member {member.name}"
    if not member.isfile():
        return Unusable("a link", place, "Make the archive with tar's --dereference and --hard-dereference.")
    text = whole_text(archive.extractfile(member), place)
    if isinstance(text, Unusable):
        return text
    return Row({text_field: text}, place) if text_field else json_row(text, place)
