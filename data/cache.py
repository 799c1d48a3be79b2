"""The cache into which a run prepares the raw text that it names, once."""

import hashlib
import json
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich import filesize

from shardwright.conf.schema import DataConfig
from shardwright.data import journal, shards
from shardwright.data.agreement import AGREEMENT, PrepareSettings, fingerprint
from shardwright.data.documents import DocumentReader
from shardwright.data.encode import sample_texts
from shardwright.data.inputs import InputFile, find_files
from shardwright.data.prepare import prepare
from shardwright.data.rules import PRESENT_RULES, DataRules
from shardwright.data.storage import size_of
from shardwright.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from shardwright.data.tokenizer_training import DESIGN, train_tokenizer
from shardwright.errors import UserError
from shardwright.files import default_cache, locked
from shardwright.urls import is_url

LARGEST_RAW_TEXT = 10**9


def cache_folder(data: DataConfig) -> Path:
    return Path(data.cache_dir or default_cache())


def _has_agreement(url: str) -> bool:
    """Tell whether a preparation has begun in a bucket. `prepare` writes to no web server."""
    return not url.startswith("http") and size_of(f"{url}/{journal.FOLDER}/{AGREEMENT}") is not None


@dataclass(frozen=True)
class Cache:
    """A folder of entries that are named by all they depend on. The first process to ask makes one; others wait."""

    folder: Path
    text_field: str
    say: Callable[[str], None]
    rules: DataRules = PRESENT_RULES

    @property
    def _reader(self) -> DocumentReader:
        return DocumentReader(self.text_field, rules=self.rules)

    def raw_files(self, location: str) -> list[InputFile]:
        """List the files of raw text at `location`, and refuse more than a run should prepare itself."""
        if (Path(location) / journal.FOLDER).exists() or (is_url(location) and _has_agreement(location)):
            raise UserError(f"the preparation of {location} is not finished. Run its `prepare` command again.")
        files = find_files([location], self.folder, self.say, self.rules)
        size = sum(file.size for file in files)
        if size > LARGEST_RAW_TEXT:
            field = "" if self.text_field == "text" else f" --text-field {shlex.quote(self.text_field)}"
            raise UserError(
                f"{location} is {filesize.decimal(size)} of raw text, and a run prepares at most "
                f"{filesize.decimal(LARGEST_RAW_TEXT)} itself. Run this, and then train with data.path=DIR:\n"
                f"  shardwright prepare {shlex.quote(location)}{field} --out DIR"
            )
        return files

    def tokenizer(self, files: Sequence[InputFile], vocab_size: int) -> Tokenizer:
        """Return a BPE that is trained on the files."""
        entry = self.entry("tokenizer", files, vocab_size, DESIGN)
        if not has_tokenizer(str(entry)):
            with locked(entry.with_suffix(".lock")):
                if not has_tokenizer(str(entry)):
                    self.say(f"Training a tokenizer of {vocab_size:,} tokens")
                    tokenizer = train_tokenizer(sample_texts(files, self._reader), vocab_size)
                    entry.mkdir(exist_ok=True)
                    tokenizer.save(entry)
        return load_tokenizer(str(entry))

    def corpus(self, files: Sequence[InputFile], tokenizer: Tokenizer) -> str:
        """Return the location of the corpus that is prepared from the files."""
        entry = self.entry("corpus", files, tokenizer)
        if not shards.is_prepared(str(entry)):
            with locked(entry.with_suffix(".lock")):
                if not shards.is_prepared(str(entry)):
                    prepare(files, entry, tokenizer, PrepareSettings(self._reader), say=self.say)
        return str(entry)

    def entry(self, kind: str, files: Sequence[InputFile], tokenizer: Tokenizer | int, *more: object) -> Path:
        """Return the folder of an entry, which need not exist. `more` is whatever else it depends on, as JSON."""
        # `cp -p` can change a file and keep its size and modification time, but not its ctime.
        changed = [Path(file.location).stat().st_ctime_ns for file in files if not is_url(file.location)]
        facts = [self.rules.number, files, changed, self.text_field, fingerprint(tokenizer), *more]
        return self.folder / f"{kind}-{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]}"
