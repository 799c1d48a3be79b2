"""From input files to a prepared corpus, in independent parts that each survive a kill."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from rich import filesize

from shardwright.data import journal
from shardwright.data.agreement import SHARD_FILE, Settings, agree, part_lock
from shardwright.data.encode import Position, encode, read_from
from shardwright.data.inputs import InputFile
from shardwright.data.journal import Entry, Journal
from shardwright.data.records import Mended, Part, Unusable
from shardwright.data.shards import MANIFEST, ShardWriter, write_manifest
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.files import locked, sync
from shardwright.progress import Progress, quantity


def prepare(
    files: Sequence[InputFile],
    out: Path,
    tokenizer: Tokenizer | int,
    settings: Settings = Settings(),  # noqa: B008 (it is frozen)
    part: int = 0,
    say: Callable[[str], None] = print,
) -> None:
    """Do what is left of one part. The part that finishes last writes the manifest.

    `tokenizer` may be the size of a BPE to train on a sample of `files`.
    """
    names = [path.name for path in out.iterdir()] if out.exists() else []
    if names and journal.FOLDER not in names:
        raise UserError(f"{out} is not empty. Choose a new folder.")
    settings.reader.refuse_at_once(files)
    with locked(part_lock(out, part), f"another process is preparing part {part} of {out}."):
        tokenizer, rules, shares = agree(files, out, tokenizer, settings, part, say)
        tokenizer = tokenizer.with_start([]) if rules == 1 else tokenizer
        settings = replace(settings, reader=replace(settings.reader, end_token=tokenizer.end_token, rules=rules))
        if (out / MANIFEST).exists() and not all(each.is_complete for each in _journals(out, shares)):
            raise UserError(f"{out} holds a corpus whose input files were different. Choose a new folder.")
        mine = Journal(out, part, shares[part])
        if not mine.is_complete:
            kinds = Counter(map(settings.reader.format_of, shares[part]))
            size = filesize.decimal(sum(file.size for file in shares[part]))
            listed = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
            resumed = f", from shard {len(mine.entries)} on" if mine.entries else ""
            say(f"Tokenizing {size} (files: {listed or 'none'}){resumed}")
            _write_part(shares[part], out, part, mine, tokenizer, settings)
        # Each part reads the journals after writing its own, so the last one sees them all complete.
        journals = _journals(out, shares)
        with locked(out / journal.FOLDER / "lock"):
            _conclude(journals, out, tokenizer, say)


def _journals(out: Path, shares: list[list[InputFile]]) -> list[Journal]:
    return [Journal(out, part, share) for part, share in enumerate(shares)]


def _write_part(
    files: Sequence[InputFile],
    out: Path,
    part: int,
    record: Journal,
    tokenizer: Tokenizer,
    settings: Settings,
) -> None:
    record.save()  # without the entries that no longer hold, before their shards are overwritten
    total = sum(file.size for file in files)
    entry, writer, progress, parts = Entry(), None, None, list[np.ndarray]()
    tokens = sum(earlier.shard.tokens for earlier in record.entries if earlier.shard)
    items = read_from(files, record.position, settings.reader)
    with ExitStack() as cleanup:
        for count, (item, document) in enumerate(encode(items, tokenizer)):
            progress = progress or cleanup.enter_context(Progress(total, item.bytes_read))
            if isinstance(document, Unusable):
                entry.dropped[document.reason] = entry.dropped.get(document.reason, 0) + 1
                entry.first_dropped.setdefault(document.reason, document.place)
                parts.clear()
                continue
            parts.append(document)
            tokens += len(document)
            if count % 16 == 0 or len(parts) > 1:
                progress.update(item.bytes_read, f"{item.bytes_read / total:.0%}  {quantity(tokens)} tokens")
            if isinstance(item.record, Part):
                continue
            if writer is None:
                writer = ShardWriter(out, f"{part:05}-{len(record.entries):05}")
                cleanup.callback(writer.abandon)
            writer.add(np.concatenate(parts) if len(parts) > 1 else document)
            parts.clear()
            entry.mended += isinstance(item.record, Mended)
            if writer.tokens >= settings.shard_tokens:
                entry.shard, entry.after = writer.finish(), item.after
                record.add(entry)
                entry, writer = Entry(), None
        entry.shard, entry.after = writer.finish() if writer else None, Position(len(files))
        record.add(entry)


def _conclude(parts: list[Journal], out: Path, tokenizer: Tokenizer, say: Callable[[str], None]) -> None:
    is_sealed = (out / MANIFEST).exists()
    if missing := [number for number, part in enumerate(parts) if not part.is_complete]:
        listed = ", ".join(map(str, missing[:10])) + (", ..." if len(missing) > 10 else "")
        say(f"This part is done. The last to finish writes the manifest. Not done, or changed since: part {listed}")
        return
    entries = [entry for part in parts for entry in part.entries]
    shards = [entry.shard for entry in entries if entry.shard]
    dropped = sum((Counter(entry.dropped) for entry in entries), Counter[str]())
    kept, tokens = sum(shard.documents for shard in shards), sum(shard.tokens for shard in shards)
    say(f"Documents: {kept + dropped.total():,} in = {kept:,} kept + {dropped.total():,} dropped")
    for reason, count in dropped.most_common():
        place = next(entry.first_dropped[reason] for entry in entries if reason in entry.dropped)
        say(f"  {count:,} {reason}; the first is {place}")
    if mended := sum(entry.mended for entry in entries):
        say(f"Mended: {mended:,} document(s) had half a character (a lone surrogate), and now have U+FFFD in its place")
    if not shards:
        raise UserError("the input has no document with text.")
    if not is_sealed:
        names = {shard.name for shard in shards}
        for file in out.iterdir():
            if SHARD_FILE.fullmatch(file.name) and file.name.partition(".")[0] not in names:
                file.unlink()  # from an attempt on other input
        write_manifest(out, tokenizer, shards, dict(sorted(dropped.items())))
        sync(out)
    state = "was already prepared" if is_sealed else "is ready"
    say(f"{out} {state}: {tokens:,} tokens in {len(shards):,} shard(s), vocabulary {tokenizer.vocab_size:,}")
