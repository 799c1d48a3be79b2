"""The documents of an input file, in any format and compression."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from shardwright.data.inputs import InputFile
from shardwright.data.records import EMPTY, Record, Unusable, document_of, json_row, whole_text
from shardwright.data.rows import DAMAGE, ROW_FORMATS, decompressed, named_format, rows_in
from shardwright.data.rules import PRESENT_RULES, DataRules
from shardwright.data.storage import open_stream
from shardwright.data.text import read_text, separators
from shardwright.data.tokenizer import END_OF_TEXT
from shardwright.errors import UserError

FORMATS = ("text", *ROW_FORMATS)
_TAR_MAGIC_BYTES = slice(257, 263)
_TAR_MAGICS = (b"ustar\0", b"ustar ")


@dataclass(frozen=True)
class DocumentReader:
    """How to read documents from files. An empty one is dropped, and other faults are errors unless `skip_bad`."""

    text_field: str = "text"
    format: str | None = None  # If this is set, all files have this format, whatever their suffixes.
    skip_bad: bool = False
    separator: str | None = None  # This text separates the documents of a text file.
    end_token: str = END_OF_TEXT  # On a line of its own, this separates them too.
    rules: DataRules = PRESENT_RULES

    def format_of(self, file: InputFile) -> str:
        kind = self.format or named_format(file) or "text"
        return "text" if kind in ("csv", "tsv") and not self.rules.splits_files else kind

    def refuse_unused_separator(self, files: Sequence[InputFile]) -> None:
        if self.separator and all(self.format_of(file) != "text" for file in files):
            raise UserError("--separator splits plain text files, and the inputs have none. Leave it out.")

    def read(self, file: InputFile, known: int = 0) -> Iterator[tuple[Record, int]]:
        """Yield each document, or why it is dropped, with about how many bytes of the file have been read.

        The first `known` records raise no error, because an earlier attempt has dealt with them.
        """
        kind = self.format_of(file)
        count = position = 0
        try:
            with open_stream(file.location, file.size) as raw:
                for count, record in enumerate(self._records(decompressed(raw, file), kind), 1):
                    if isinstance(record, Unusable):
                        record = self._dropped(file, record, is_known=count <= known)
                    elif kind == "text" and not self.format and count == 1:
                        self._refuse_json_lines(file, record)
                    position = raw.tell()
                    yield record, position
        except DAMAGE as error:
            place = f" after record {count:,}, near byte {position:,}" if count else ""
            raise UserError(
                f"cannot read {file.location} as {kind}{place}: {error}. Mend it, or leave it out."
            ) from None
        if not count:
            yield Unusable(EMPTY, file.location), file.size

    def _records(self, stream: IO[bytes], kind: str) -> Iterator[Record]:
        """Read the records of a decompressed stream in the format `kind`."""
        if kind != "text":
            rows = rows_in(stream, kind, [self.text_field], is_chosen=bool(self.format))
            return (document_of(row, self.text_field) for row in rows)
        if not self.rules.splits_files:
            return iter([whole_text(stream)])
        buffered = io.BufferedReader(stream)  # type: ignore[type-var]
        # A tar may lack its suffix, as OpenWebText's NAME.xz does.
        if not self.format and buffered.peek()[_TAR_MAGIC_BYTES] in _TAR_MAGICS:
            return self._records(buffered, "webdataset")
        return read_text(buffered, separators(sorted({END_OF_TEXT, self.end_token}), self.separator))

    def _dropped(self, file: InputFile, record: Unusable, is_known: bool) -> Unusable:
        """Return the record with the file in its place, or raise a `UserError` if it may not be dropped."""
        place = ", ".join(filter(None, [file.location, record.place]))
        if record.reason != EMPTY and not self.skip_bad and not is_known:
            raise UserError(
                f"{place} is {record.reason}. {record.advice} `prepare --skip-bad` drops and counts such documents."
            )
        return record._replace(place=place)

    def _refuse_json_lines(self, file: InputFile, text: str) -> None:
        first_row = json_row(text.partition("\n")[0], "") if text.startswith("{") else None
        if first_row and isinstance(document_of(first_row, self.text_field), str):
            raise UserError(
                f"{file.location} is named as plain text, and starts as JSON Lines. Rename it to .jsonl, or say "
                "which it is with `prepare --format jsonl` or `--format text`."
            )
