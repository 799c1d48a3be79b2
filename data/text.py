"""The documents of a plain text file, which is streamed whatever its size."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import IO

from shardwright.data.records import DECODING, EMPTY, DocumentPiece, Record, Unusable, fault_in

PIECE = 1 << 20  # This is in characters. The tokenizer needs about a hundred times a piece's size in memory.
MOST_PIECES = 256  # A document ends after so many pieces, since its tokens are held in memory until it ends.
# No tokenizer joins the two sides of these places: before the space between words, or at the start of a line.
_CUTS = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])"), re.compile(r"(?<=\S\n)(?=\S)")


def separators(end_tokens: Iterable[str], separator: str | None) -> re.Pattern[str]:
    """Return a pattern for what separates documents: a line with only an end token, or `separator` anywhere.

    A separator that fills a line takes its line break along.
    """
    patterns = [rf"^[ \t]*{re.escape(token)}[ \t]*(?:\n|\Z)" for token in end_tokens]
    if separator:
        patterns += [rf"^{re.escape(separator)}\n", re.escape(separator)]
    return re.compile("|".join(patterns), re.MULTILINE)


def read_text(stream: IO[bytes], separator: re.Pattern[str]) -> Iterator[Record]:
    """Yield the documents of a text file.

    A long document comes as `DocumentPiece`s and then its end. After a fault, the rest of its document is passed over.
    """
    line = 1
    first_line = 1  # This and the next two describe the present document.
    pieces = 0
    is_faulty = False
    for text, following in _pieces(stream, separator):
        place = f"the document from line {first_line}" if first_line > 1 else ""
        pieces += 1
        is_end = following is not None or pieces == MOST_PIECES
        if is_faulty:
            pass
        elif fault := fault_in(text, place, line - first_line, is_file=True):
            is_faulty = True
            yield fault
        elif not is_end:
            yield DocumentPiece(text)
        elif pieces > 1 or text.strip():
            yield text
        elif following or not place:  # The blank end of a file after its last separator is no document.
            yield Unusable(EMPTY, place)
        line += (text + (following or "")).count("\n")
        if is_end:
            first_line = line
            pieces = 0
            is_faulty = is_faulty and following is None


def _pieces(stream: IO[bytes], separator: re.Pattern[str]) -> Iterator[tuple[str, str | None]]:
    """Yield pieces of text with what follows them: a separator, "" at the file's end, or None within a document."""
    file = io.TextIOWrapper(stream, **DECODING)
    text = ""
    is_at_end = False
    while not is_at_end:
        more = file.read(PIECE)
        text += more
        is_at_end = len(more) < PIECE
        start = 0
        for match in separator.finditer(text):
            if match.end() < len(text) or is_at_end:  # Otherwise the separator may go on in what is yet to be read.
                yield text[start : match.start()], match[0]
                start = match.end()
        text = text[start:]
        while len(text) > 2 * PIECE:
            cut = _safe_cut(text)
            yield text[:cut], None
            text = text[cut:]
    yield text, ""


def _safe_cut(text: str) -> int:
    """Return where to end a piece, if possible at a place that does not change the tokens."""
    for pattern in _CUTS:
        if match := pattern.search(text, PIECE, PIECE * 3 // 2):
            return match.start()
    return PIECE
