"""What an input file yields: the text of a document, or why a record cannot be one."""

import io
import json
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


Record = str | Unusable


def too_long(place: str = "") -> Unusable:
    advice = "Split it into documents: one file, or one line of JSON, each."
    return Unusable(f"longer than {LONGEST_DOCUMENT / 10**6:g} MB", place, advice)


def no_text(field: str, fields: list[str], place: str) -> Unusable:
    if field in fields:
        return Unusable(NO_TEXT, place, f"Its {field!r} is not a string.")
    return Unusable(NO_TEXT, place, f"It has no {field!r}, and its fields are {fields}: choose one as the text field.")


def checked(text: str, place: str) -> Record:
    try:
        if len(text.encode()) > LONGEST_DOCUMENT:
            return too_long(place)
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        return Unusable(NOT_TEXT, place, f"The first fault is in line {line} of the document. Save it as UTF-8.")
    return text if text and not text.isspace() else Unusable(EMPTY, place)


def whole_text(stream: IO[bytes], place: str = "") -> Record:
    content = stream.read(LONGEST_DOCUMENT + 1)
    if len(content) > LONGEST_DOCUMENT:
        return too_long(place)
    if b"\0" in content:
        return _has_zero_bytes(place)
    return checked(io.TextIOWrapper(io.BytesIO(content), **DECODING).read(), place)


def json_record(text: str, field: str, place: str) -> Record:
    try:
        value = json.loads(text.removeprefix("\ufeff"))  # joined files have a mark at each seam
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        advice = f'Each line must be one object, such as {{"{field}": "..."}}.'
        return _has_zero_bytes(place) if "\0" in text else Unusable("not a JSON object", place, advice)
    return checked(value[field], place) if isinstance(value.get(field), str) else no_text(field, list(value), place)


def _has_zero_bytes(place: str) -> Unusable:
    return Unusable(NOT_TEXT, place, "It has zero bytes, as binary and UTF-16 files do. Save text as UTF-8.")
