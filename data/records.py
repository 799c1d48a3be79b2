"""What an input file yields: a record's fields, the text of a document, or why a record is unusable."""

import io
import json
import re
from collections.abc import Collection
from typing import IO, Any, NamedTuple

# This is in bytes of UTF-8. The tokenizer needs about a hundred times a document's size in memory.
LONGEST_DOCUMENT = 32_000_000
# These are reasons for which a record is `Unusable`.
EMPTY = "empty"
NOT_TEXT = "not UTF-8 text"
NO_TEXT = "without text"
# Invalid bytes become lone surrogates, so that they cost one document and not the rest of the file.
DECODING: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape"}


class Unusable(NamedTuple):
    """What a reader yields in the place of a record that cannot be used."""

    reason: str
    place: str = ""  # This says where the record is within its file.
    advice: str = ""

    @property
    def problem(self) -> str:
        """The reason and the advice, as a clause for a message that has named the place."""
        return f"it is {self.reason}. {self.advice}".rstrip(". ")


class Row(NamedTuple):
    """A record with fields: a JSON object, or a row of a table."""

    fields: dict[str, Any]
    place: str = ""  # This says where the record is within its file.
    json_text: str = ""  # The record was parsed from this text.
    is_all_text: bool = False  # This is true for a format such as CSV, which has no numbers or lists.

    def get(self, name: str) -> Any:
        """Return the value of a field, whose name may differ in letter case, or None."""
        return self.fields.get(spelling_of(name, self.fields) or name)


class DocumentPiece(str):
    """A piece of a long document, which the next record continues."""


class MendedDocument(str):
    """A document that had half a character, as where a crawler has cut an emoji in two, and now has U+FFFD there."""


Record = str | Unusable
_SURROGATE = re.compile("[\ud800-\udfff]")


def spelling_of(name: str, names: Collection[str]) -> str | None:
    """Return `name` if it is among `names`, or else the only one of them that differs from it just in case."""
    if name in names:
        return name
    alike = [candidate for candidate in names if candidate.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def parse_if_text(value: Any, name: str) -> Any:
    """Return a list or an object that may be given as JSON text, as in a table. Blank text stands for None."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError:
        raise ValueError(f"{name} must be a list or an object in JSON, and not the text {value[:40]!r}") from None


def too_long(place: str = "") -> Unusable:
    advice = "Split it into documents: one file, or one line of JSON, each."
    return Unusable(f"longer than {LONGEST_DOCUMENT / 10**6:g} MB", place, advice)


def no_text(field: str, fields: list[str], place: str) -> Unusable:
    if spelling_of(field, fields):
        return Unusable(NO_TEXT, place, f"Its {field!r} is not a string.")
    return Unusable(NO_TEXT, place, f"It has no {field!r}, and its fields are {fields}: choose one as the text field.")


def fault_in(text: str, place: str, lines_before: int = 0, is_file: bool = False) -> Unusable | None:
    """Return why `text` is unusable, or None if it is fine.

    In a file, unlike in a JSON string, a zero byte shows that it is no text.
    """
    if is_file and "\0" in text:
        return _has_zero_bytes(place)
    try:
        return too_long(place) if len(text.encode()) > LONGEST_DOCUMENT else None
    except UnicodeEncodeError as error:
        line = lines_before + text.count("\n", 0, error.start) + 1
        return Unusable(NOT_TEXT, place, f"The first fault is in line {line} of the document. Save it as UTF-8.")


def checked_document(text: str, place: str) -> Record:
    """Return `text`, or why it is unusable as a document."""
    if fault := fault_in(text, place):
        return fault
    return text if text and not text.isspace() else Unusable(EMPTY, place)


def whole_text(stream: IO[bytes], place: str = "") -> Record:
    """Read all of a stream as one document."""
    content = stream.read(LONGEST_DOCUMENT + 1)
    if len(content) > LONGEST_DOCUMENT:
        return too_long(place)
    if b"\0" in content:
        return _has_zero_bytes(place)
    return checked_document(io.TextIOWrapper(io.BytesIO(content), **DECODING).read(), place)


def json_row(text: str, place: str) -> Row | Unusable:
    """Parse one JSON object."""
    advice = 'Each record must be one object, such as {"name": "..."}.'
    try:
        value = json.loads(text.removeprefix("\ufeff"))  # Joined files have a byte order mark at every seam.
    except (ValueError, RecursionError) as error:
        value = None
        advice = f"{getattr(error, 'msg', error)}. {advice}"
    if isinstance(value, dict):
        return Row(value, place, json_text=text)
    return _has_zero_bytes(place) if "\0" in text else Unusable("not a JSON object", place, advice)


def document_of(row: Row | Unusable, field: str) -> Record:
    """Return the document in that field of a row, or why there is none."""
    if isinstance(row, Unusable):
        return row
    text = row.get(field)
    if not isinstance(text, str):
        return no_text(field, list(row.fields), row.place)
    record = checked_document(text, row.place)
    is_not_text = isinstance(record, Unusable) and record.reason == NOT_TEXT
    # A surrogate that the JSON text itself lacks comes from an escape such as \ud83d, and not from invalid bytes.
    if is_not_text and row.json_text and not _SURROGATE.search(row.json_text):
        return checked_document(MendedDocument(_SURROGATE.sub("\ufffd", text)), row.place)
    return record


def _has_zero_bytes(place: str) -> Unusable:
    return Unusable(NOT_TEXT, place, "It has zero bytes, as binary and UTF-16 files do. Save text as UTF-8.")
