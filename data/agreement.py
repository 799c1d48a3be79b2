"""What all parts and attempts of one preparation share: the settings, the tokenizer, and who has which file."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from shardwright.data.documents import DocumentReader
from shardwright.data.encode import sample_texts
from shardwright.data.inputs import InputFile
from shardwright.data.journal import FOLDER
from shardwright.data.overlap.index import NgramIndex
from shardwright.data.rules import DataRules
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.data.tokenizer_training import train_tokenizer
from shardwright.errors import UserError
from shardwright.files import is_locked, locked, write_whole
from shardwright.store.url_path import AnyPath
from shardwright.stored.migrations.corpora import rules_numbered, upgrade_agreement

AGREEMENT = "agreement.json"
_OTHER_EXCLUSIONS = "--exclude-tasks, --exclude-text or --ngram left out other text"
SHARD_TOKENS = 1 << 27
SHARD_FILE = re.compile(r"\d{5,}-\d{5,}\.(tar|index\.npy)")


@dataclass(frozen=True)
class PrepareSettings:
    """How to read the input, into how many independent parts to split the work, and how large a shard is."""

    reader: DocumentReader = field(default_factory=DocumentReader)
    parts: int = 1
    shard_tokens: int = SHARD_TOKENS
    excluded: NgramIndex | None = None  # A document that has one of these n-grams is dropped.


class Agreement(NamedTuple):
    """What the first part to arrive has fixed for all parts."""

    tokenizer: Tokenizer
    rules: DataRules
    files_by_part: list[list[InputFile]]


def part_lock(out: AnyPath, part: int) -> AnyPath:
    return out / FOLDER / f"part-{part:05}.lock"


def fingerprint(tokenizer: Tokenizer | int) -> str:
    """Return a text that differs for tokenizers that may encode differently. A number is a BPE's size."""
    if isinstance(tokenizer, int):
        return f"a trained BPE of {tokenizer}"
    return hashlib.sha256((tokenizer.end_token + tokenizer.definition).encode()).hexdigest()[:16]


def agree(
    files: Sequence[InputFile],
    out: AnyPath,
    tokenizer: Tokenizer | int,
    settings: PrepareSettings,
    part: int,
    say: Callable[[str], None],
) -> Agreement:
    """Join the preparation that has begun in `out`, or begin it, training a tokenizer if one is given as a size.

    Other settings than those it began with are refused once it has a shard, or while another part is running.
    """
    path = out / FOLDER / AGREEMENT
    reader = settings.reader
    requested = {
        "text_field": reader.text_field,
        "format": reader.format,
        "separator": reader.separator,
        "parts": settings.parts,
        "shard_tokens": settings.shard_tokens,
        "tokenizer": fingerprint(tokenizer),
        "excluded": settings.excluded.digest if settings.excluded else None,
    }
    listing = hashlib.sha256(json.dumps(files).encode()).hexdigest()
    with locked(out / FOLDER / "lock"):
        if path.exists():
            fixed = upgrade_agreement(json.loads(path.read_bytes()))
            different = [
                _OTHER_EXCLUSIONS if key == "excluded" else f"{key} was {fixed[key]} and is now {value}"
                for key, value in requested.items()
                if value != fixed[key]
            ]
            if not any(file.location in fixed["owners"] for file in files):
                different.append(f"the first input was {next(iter(fixed['owners']))}")
            is_binding = _is_under_way(out, part)
            if different and is_binding:
                raise UserError(
                    f"{out} was begun with other settings ({'; '.join(different)}). Repeat them, or use a new folder."
                )
            if not different and (is_binding or fixed["listing"] == listing):
                files_by_part = _files_by_part(files, fixed["owners"], settings.parts)
                return Agreement(load_tokenizer(str(out.absolute())), rules_numbered(fixed["rules"]), files_by_part)
            for stale in [path, *path.parent.glob("part-*.json")]:  # The earlier attempt came to nothing.
                stale.unlink()
        if isinstance(tokenizer, int):
            say(f"Training a tokenizer of {tokenizer:,} tokens")
            tokenizer = train_tokenizer(sample_texts(files, reader), tokenizer)
        tokenizer.save(out)
        owners = _assign_files(files, settings.parts)
        write_whole(path, json.dumps(requested | {"rules": reader.rules.number, "listing": listing, "owners": owners}))
        return Agreement(tokenizer, reader.rules, _files_by_part(files, owners, settings.parts))


def _is_under_way(out: AnyPath, part: int) -> bool:
    """Tell whether the preparation has written a shard, or has another part than `part` running."""
    if any(SHARD_FILE.fullmatch(file.name) for file in out.iterdir()):
        return True
    return any(is_locked(lock) for lock in (out / FOLDER).glob("part-*.lock") if lock != part_lock(out, part))


def _assign_files(files: Sequence[InputFile], parts: int) -> dict[str, int]:
    """Return the part of each file, by its location.

    Parts get consecutive files of about equal size, so the documents are in the same order for any number of parts.
    """
    *starts, total = accumulate((file.size for file in files), initial=0)
    # A file goes to the part in which its middle byte lies.
    return {
        file.location: (2 * start + file.size) * parts // (2 * total + 2)
        for file, start in zip(files, starts, strict=True)
    }


def _files_by_part(files: Sequence[InputFile], owners: dict[str, int], parts: int) -> list[list[InputFile]]:
    """Group the files by part. One stays with its part when files change, and a new one joins the one before."""
    groups: list[list[InputFile]] = [[] for _ in range(parts)]
    part = 0
    for file in files:
        part = max(part, owners.get(file.location, part))
        groups[part].append(file)
    return groups
