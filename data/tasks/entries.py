"""What an entry of `eval.tasks` or of `--tasks` says: a name or a path, and a number of few-shot examples."""

import re
from pathlib import Path
from typing import NamedTuple

from shardwright.data.storage import absolute
from shardwright.errors import UserError
from shardwright.urls import is_url

_LOOKS_LIKE_A_PATH = re.compile(r"[/*{~]|\.(jsonl?|ndjson|[ct]sv|parquet|ya?ml|txt|gz|zstd?|xz|bz2)$", re.IGNORECASE)


class TaskEntry(NamedTuple):
    source: str  # This is a name of lm-evaluation-harness, a path or a URL.
    shots: int | None  # None leaves the number of few-shot examples to the task's definition.

    @classmethod
    def parse(cls, text: str) -> "TaskEntry":
        """Read `SOURCE` or `SOURCE:SHOTS`. A path becomes absolute."""
        match = re.fullmatch(r"(.+):(\d{1,3})", text)
        source, shots = (match[1], int(match[2])) if match and not Path(text).exists() else (text, None)
        if re.fullmatch(r".+:(-\d+|\d{4,})", source) and not (Path(source).exists() or is_url(source)):
            raise UserError(f"the task {text} needs a number of few-shot examples from 0 to 999 after its colon.")
        is_path = _LOOKS_LIKE_A_PATH.search(source) or Path(source).exists()
        return cls(absolute(source) if is_path else source, shots)

    def __str__(self) -> str:
        return self.source if self.shots is None else f"{self.source}:{self.shots}"

    @property
    def is_name(self) -> bool:
        return not (self.source.startswith("/") or is_url(self.source))

    @property
    def is_definition(self) -> bool:
        """Tell whether the entry is a YAML file in the harness's format."""
        return not self.is_name and self.source.lower().endswith((".yaml", ".yml"))

    @property
    def needs_fetching(self) -> bool:
        """Tell whether the harness must find the entry's items, which are otherwise in the files that it names."""
        return self.is_name or self.is_definition
