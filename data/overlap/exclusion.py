"""Leaving the documents that have an index's n-grams out of a preparation."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardwright.data.encode import InputRecord
from shardwright.data.inputs import InputFile
from shardwright.data.overlap.index import NgramIndex
from shardwright.data.overlap.words import Words, batches_of
from shardwright.data.records import DocumentPiece, Unusable

OVERLAPPING = "with text of the excluded tasks or files"  # This is a reason for which a document is dropped.
_CHARACTERS_AT_ONCE = 1 << 20


def without_overlap(
    records: Iterator[InputRecord], files: Sequence[InputFile], index: NgramIndex
) -> Iterator[InputRecord]:
    """Yield the records, with one `Unusable` in the place of each document that has an n-gram of the index."""
    for groups in _in_batches(whole_records(records)):
        overlapping: set[int] = set()
        for batch in batches_of(enumerate(map(text_of, groups))):
            words = Words(batch)
            overlapping.update(
                batch[piece].owner for piece in np.unique(words.pieces_of(index.search(words).first_words))
            )
        for number, group in enumerate(groups):
            if number in overlapping:
                yield group[-1]._replace(record=Unusable(OVERLAPPING, place_of(group, files)), context="")
            else:
                yield from group


def _in_batches(groups: Iterable[list[InputRecord]]) -> Iterator[list[list[InputRecord]]]:
    batch = []
    size = 0
    for group in groups:
        batch.append(group)
        size += sum(len(item.record) for item in group)
        if size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch = []
            size = 0
    yield batch


def whole_records(records: Iterator[InputRecord]) -> Iterator[list[InputRecord]]:
    """Group the pieces of each long document. Any other record is a group of its own."""
    group = []
    for item in records:
        group.append(item)
        if not isinstance(item.record, DocumentPiece):
            yield group
            group = []


def text_of(group: Sequence[InputRecord]) -> str:
    """Return the text of a group of `whole_records`, which is empty for an unusable document."""
    return "" if isinstance(group[-1].record, Unusable) else "".join(str(item.record) for item in group)


def place_of(group: Sequence[InputRecord], files: Sequence[InputFile]) -> str:
    position = group[0].after
    return f"{files[position.file].location}, record {position.records:,}"
