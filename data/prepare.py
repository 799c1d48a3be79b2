"""From input files to a prepared corpus, in independent parts that each survive a kill."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from rich import filesize

from shardwright.data import journal
from shardwright.data.documents import Unusable, format_of
from shardwright.data.encode import Position, encode, read_from, sample_texts
from shardwright.data.inputs import InputFile
from shardwright.data.journal import Entry, Journal
from shardwright.data.shards import MANIFEST, ShardWriter, write_manifest
from shardwright.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer, train_tokenizer
from shardwright.errors import UserError
from shardwright.files import locked, sync, write_json
from shardwright.progress import Progress, quantity

SHARD_TOKENS = 1 << 27
_SHARD_FILE = re.compile(r"\d{5,}-\d{5,}\.(tar|index\.npy)")


@dataclass(frozen=True)
class Settings:
    """What all parts and attempts of one preparation must agree on, besides the tokenizer."""

    text_field: str = "text"
    parts: int = 1
    shard_tokens: int = SHARD_TOKENS


def prepare(
    files: Sequence[InputFile],
    out: Path,
    tokenizer: Tokenizer | int,
    settings: Settings = Settings(),
    part: int = 0,
    skip_bad: bool = False,
    say: Callable[[str], None] = print,
) -> None:
    """Do what is left of one part. The part that finishes last writes the manifest.

    `tokenizer` may be the size of a BPE to train on a sample of `files`.
    """
    progress = out / journal.FOLDER
    if not progress.exists() and out.exists() and any(path != progress for path in out.iterdir()):
        raise UserError(f"{out} is not empty. Choose a new folder.")
    shares = _split(files, settings.parts)
    with locked(progress / f"part-{part:05}.lock", f"another process is preparing part {part} of {out}."):
        with locked(progress / "lock"):
            tokenizer = _agree(files, out, tokenizer, settings, skip_bad, say)
        mine = Journal(out, part, shares[part])
        if not mine.is_complete and not (out / MANIFEST).exists():
            kinds = Counter(format_of(file).name for file in shares[part])
            size = filesize.decimal(sum(file.size for file in shares[part]))
            listed = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
            resumed = f", from shard {len(mine.entries)} on" if mine.entries else ""
            say(f"Tokenizing {size} (files: {listed or 'none'}){resumed}")
            _write_part(shares[part], out, part, mine, tokenizer, settings, skip_bad)
        with locked(progress / "lock"):
            _conclude([Journal(out, number, share) for number, share in enumerate(shares)], out, tokenizer, say)


def _split(files: Sequence[InputFile], parts: int) -> list[list[InputFile]]:
    """Runs of about equal size, so that the documents are in the same order for any number of parts."""
    shares: list[list[InputFile]] = [[] for _ in range(parts)]
    before, total = 0, sum(file.size for file in files) + 1
    for file in files:
        shares[(2 * before + file.size) * parts // (2 * total)].append(file)
        before += file.size
    return shares


def _agree(
    files: Sequence[InputFile],
    out: Path,
    tokenizer: Tokenizer | int,
    settings: Settings,
    skip_bad: bool,
    say: Callable[[str], None],
) -> Tokenizer:
    """Have the first part to arrive fix the settings and the tokenizer, and hold the others to them."""
    path = out / journal.FOLDER / "settings.json"
    wanted = asdict(settings) | {"tokenizer": fingerprint(tokenizer)}
    if path.exists() and has_tokenizer(str(out)):
        fixed = json.loads(path.read_bytes())
        if not (different := [key for key in wanted if wanted[key] != fixed.get(key)]):
            return load_tokenizer(str(out))
        if any(_SHARD_FILE.fullmatch(file.name) for file in out.iterdir()):
            listed = "; ".join(f"{key} was {fixed.get(key)} and is now {wanted[key]}" for key in different)
            raise UserError(f"{out} was begun with other settings ({listed}). Repeat them, or choose a new folder.")
        for stale in [path, *path.parent.glob("part-*.json")]:
            stale.unlink()
    if isinstance(tokenizer, int):
        say(f"Training a tokenizer of {tokenizer:,} tokens")
        tokenizer = train_tokenizer(sample_texts(files, settings.text_field, skip_bad), tokenizer)
    tokenizer.save(out)
    write_json(path, wanted)
    return tokenizer


def fingerprint(tokenizer: Tokenizer | int) -> str:
    """Differs for tokenizers that may encode a text differently."""
    if isinstance(tokenizer, int):
        return f"a trained BPE of {tokenizer}"
    return hashlib.sha256((tokenizer.end_token + tokenizer.definition).encode()).hexdigest()[:16]


def _write_part(
    files: Sequence[InputFile],
    out: Path,
    part: int,
    record: Journal,
    tokenizer: Tokenizer,
    settings: Settings,
    skip_bad: bool,
) -> None:
    record.save()  # without the entries that no longer hold, before their shards are overwritten
    total = sum(file.size for file in files)
    entry, writer, progress = Entry(), None, None
    tokens = sum(earlier.shard.tokens for earlier in record.entries if earlier.shard)
    items = read_from(files, record.position, settings.text_field, skip_bad)
    with ExitStack() as cleanup:
        for count, (item, document) in enumerate(encode(items, tokenizer)):
            progress = progress or cleanup.enter_context(Progress(total, item.bytes_read))
            if isinstance(document, Unusable):
                entry.dropped[document.reason] = entry.dropped.get(document.reason, 0) + 1
                entry.first_dropped.setdefault(document.reason, document.place)
                continue
            if writer is None:
                writer = ShardWriter(out, f"{part:05}-{len(record.entries):05}")
                cleanup.callback(writer.abandon)
            writer.add(document)
            tokens += len(document)
            if count % 16 == 0:
                progress.update(item.bytes_read, f"{item.bytes_read / total:.0%}  {quantity(tokens)} tokens")
            if writer.tokens >= settings.shard_tokens:
                entry.shard, entry.after = writer.finish(), item.after
                record.add(entry)
                entry, writer = Entry(), None
        entry.shard, entry.after = writer.finish() if writer else None, Position(len(files))
        record.add(entry)


def _conclude(parts: list[Journal], out: Path, tokenizer: Tokenizer, say: Callable[[str], None]) -> None:
    is_sealed = (out / MANIFEST).exists()
    if missing := [number for number, part in enumerate(parts) if not part.is_complete]:
        if is_sealed:
            raise UserError(f"{out} holds a corpus of other or since changed files. Choose a new folder.")
        listed = ", ".join(map(str, missing[:10])) + (", ..." if len(missing) > 10 else "")
        say(f"This part is done. The last to finish writes the manifest; still to come: {listed}")
        return
    entries = [entry for part in parts for entry in part.entries]
    shards = [entry.shard for entry in entries if entry.shard]
    dropped = sum((Counter(entry.dropped) for entry in entries), Counter[str]())
    kept, tokens = sum(shard.documents for shard in shards), sum(shard.tokens for shard in shards)
    say(f"Documents: {kept + dropped.total():,} in = {kept:,} kept + {dropped.total():,} dropped")
    for reason, count in dropped.most_common():
        place = next(entry.first_dropped[reason] for entry in entries if reason in entry.dropped)
        say(f"  {count:,} {reason}; the first is {place}")
    if not shards:
        raise UserError("the input has no document with text.")
    if not is_sealed:
        names = {shard.name for shard in shards}
        for file in out.iterdir():
            if _SHARD_FILE.fullmatch(file.name) and file.name.partition(".")[0] not in names:
                file.unlink()  # from an attempt on other input
        write_manifest(out, tokenizer, shards, dict(sorted(dropped.items())))
        sync(out)
    state = "was already prepared" if is_sealed else "is ready"
    say(f"{out} {state}: {tokens:,} tokens in {len(shards):,} shard(s), vocabulary {tokenizer.vocab_size:,}")
