"""What an input file yields: a record's fields, the text of a document, or why a record is unusable."""

import io
import json
import re
from collections.abc import Collection
from typing import IO, Any, NamedTuple

# In bytes of UTF-8. The tokenizer needs about a hundred times a document's size in memory.
LONGEST_DOCUMENT = 32_000_000
EMPTY, NOT_TEXT, NO_TEXT = "empty", "not UTF-8 text", "without text"
# Invalid bytes become lone surrogates, so that they cost one document and not the rest of the file.
DECODING: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape"}


class Unusable(NamedTuple):
    reason: str
    place: str = ""  # within the file
    advice: str = ""

    @property
    def problem(self) -> str:
        """A clause for a message that has named the place."""
        return f"it is {self.reason}. {self.advice}".rstrip(". ")


class Row(NamedTuple):
    """A record with fields: a JSON object, or a row of a table."""

    fields: dict[str, Any]
    place: str = ""  # within the file
    json_text: str = ""  # that it was parsed from
    is_all_text: bool = False  # as in CSV, which has no numbers or lists

    def get(self, name: str) -> Any:
        """The value of that field, or None."""
        return self.fields.get(spelling_of(name, self.fields) or name)


class Part(str):
    """Text that the next record goes on with."""


class Mended(str):
    """A document that had half a character, as where a crawler has cut an emoji in two, and now has U+FFFD there."""


Record = str | Unusable
_SURROGATE = re.compile("[\ud800-\udfff]")


def spelling_of(name: str, names: Collection[str]) -> str | None:
    """`name` itself if it is among `names`, or else the only one that differs from it just in letter case."""
    if name in names:
        return name
    alike = [other for other in names if other.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def parsed(value: Any, name: str) -> Any:
    """A list or an object that may be given as JSON text, as tables hold them. Blank text stands for none."""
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
    """In a file, unlike in a JSON string, a zero byte shows that it is no text."""
    if is_file and "\0" in text:
        return _has_zero_bytes(place)
    try:
        return too_long(place) if len(text.encode()) > LONGEST_DOCUMENT else None
    except UnicodeEncodeError as error:
        line = lines_before + text.count("\n", 0, error.start) + 1
        return Unusable(NOT_TEXT, place, f"The first fault is in line {line} of the document. Save it as UTF-8.")


def checked(text: str, place: str) -> Record:
    return fault_in(text, place) or (text if text and not text.isspace() else Unusable(EMPTY, place))


def whole_text(stream: IO[bytes], place: str = "") -> Record:
    content = stream.read(LONGEST_DOCUMENT + 1)
    if len(content) > LONGEST_DOCUMENT:
        return too_long(place)
    if b"\0" in content:
        return _has_zero_bytes(place)
    return checked(io.TextIOWrapper(io.BytesIO(content), **DECODING).read(), place)


def json_row(text: str, place: str) -> Row | Unusable:
    advice = 'Each record must be one object, such as {"name": "..."}.'
    try:
        value = json.loads(text.removeprefix("\ufeff"))  # joined files have a mark at each seam
    except (ValueError, RecursionError) as error:
        value, advice = None, f"{getattr(error, 'msg', error)}. {advice}"
    if isinstance(value, dict):
        return Row(value, place, json_text=text)
    return _has_zero_bytes(place) if "\0" in text else Unusable("not a JSON object", place, advice)


def document_of(row: Row | Unusable, field: str) -> Record:
    """The text in that field of a row."""
    if isinstance(row, Unusable):
        return row
    if not isinstance(text := row.get(field), str):
        return no_text(field, list(row.fields), row.place)
    record = checked(text, row.place)
    is_not_text = isinstance(record, Unusable) and record.reason == NOT_TEXT
    if is_not_text and row.json_text and not _SURROGATE.search(row.json_text):  # so it is an escape
        return checked(Mended(_SURROGATE.sub("\ufffd", text)), row.place)
    return record


def _has_zero_bytes(place: str) -> Unusable:
    return Unusable(NOT_TEXT, place, "It has zero bytes, as binary and UTF-16 files do. Save text as UTF-8.")
