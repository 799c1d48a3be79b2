"""From input files to a prepared corpus, in independent parts that each survive a kill."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
from rich import filesize

from shardwright.data.agreement import SHARD_FILE, PrepareSettings, agree, part_lock
from shardwright.data.encode import InputPosition, encode, read_from
from shardwright.data.inputs import InputFile, abridged
from shardwright.data.journal import FOLDER, Journal, JournalEntry
from shardwright.data.overlap.exclusion import OVERLAPPING, without_overlap
from shardwright.data.records import DocumentPiece, MendedDocument, Unusable
from shardwright.data.shards import MANIFEST, ShardWriter, write_manifest
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.files import locked, sync
from shardwright.progress import Progress, quantity
from shardwright.store.url_path import AnyPath, UrlPath


def prepare(
    files: Sequence[InputFile],
    out: AnyPath,
    tokenizer: Tokenizer | int,
    settings: PrepareSettings = PrepareSettings(),  # noqa: B008 (it is frozen)
    part: int = 0,
    say: Callable[[str], None] = print,
) -> None:
    """Do what is left of one part. The part that finishes last writes the manifest.

    `tokenizer` may be the size of a BPE to train on a sample of `files`.
    """
    names = [path.name for path in out.iterdir()] if out.exists() else []
    if names and FOLDER not in names:
        raise UserError(f"{out} is not empty. Choose a new folder.")
    settings.reader.refuse_unused_separator(files)
    with locked(part_lock(out, part), f"another process is preparing part {part} of {out}."):
        if isinstance(out, UrlPath):
            with suppress(OSError):  # This needs rights of its own.
                out.abort_uploads(lambda name: name.startswith(f"{part:05}-") and bool(SHARD_FILE.fullmatch(name)))
        tokenizer, rules, files_by_part = agree(files, out, tokenizer, settings, part, say)
        if not rules.frames_documents:
            tokenizer = tokenizer.with_start([])
        settings = replace(settings, reader=replace(settings.reader, end_token=tokenizer.end_token, rules=rules))
        if (out / MANIFEST).exists() and not all(journal.is_complete for journal in _journals(out, files_by_part)):
            raise UserError(f"{out} holds a corpus whose input files were different. Choose a new folder.")
        part_files = files_by_part[part]
        journal = Journal(out, part, part_files)
        if not journal.is_complete:
            formats = Counter(map(settings.reader.format_of, part_files))
            size = filesize.decimal(sum(file.size for file in part_files))
            listed = ", ".join(f"{count:,} {kind}" for kind, count in formats.items())
            resumed = f", from shard {len(journal.entries)} on" if journal.entries else ""
            say(f"Tokenizing {size} (files: {listed or 'none'}){resumed}")
            _write_part(part_files, out, part, journal, tokenizer, settings)
        # Each part reads the journals after writing its own, so the last one sees them all complete.
        journals = _journals(out, files_by_part)
        with locked(out / FOLDER / "lock"):
            _conclude(journals, out, tokenizer, say)


def _journals(out: AnyPath, files_by_part: list[list[InputFile]]) -> list[Journal]:
    return [Journal(out, part, files) for part, files in enumerate(files_by_part)]


def _write_part(
    files: Sequence[InputFile],
    out: AnyPath,
    part: int,
    journal: Journal,
    tokenizer: Tokenizer,
    settings: PrepareSettings,
) -> None:
    """Tokenize a part's files from where its journal ends, and add an entry to it for every finished shard."""
    journal.save()  # The entries that no longer hold must be gone before their shards are overwritten.
    total_bytes = sum(file.size for file in files)
    tokens = sum(earlier.shard.tokens for earlier in journal.entries if earlier.shard)
    entry = JournalEntry()
    writer = None
    progress = None
    pieces: list[np.ndarray] = []  # These are the tokens of the current document.
    items = read_from(files, journal.position, settings.reader)
    if settings.excluded:
        items = without_overlap(items, files, settings.excluded)
    with ExitStack() as cleanup:
        for count, (item, encoded) in enumerate(encode(items, tokenizer)):
            if progress is None:  # Only the first record shows how many bytes an earlier attempt has done.
                progress = cleanup.enter_context(Progress(total_bytes, item.bytes_read))
            if isinstance(encoded, Unusable):
                entry.dropped[encoded.reason] = entry.dropped.get(encoded.reason, 0) + 1
                entry.first_dropped.setdefault(encoded.reason, encoded.place)
                pieces.clear()
                continue
            pieces.append(encoded)
            tokens += len(encoded)
            if count % 16 == 0 or len(pieces) > 1:
                progress.update(item.bytes_read, f"{item.bytes_read / total_bytes:.0%}  {quantity(tokens)} tokens")
            if isinstance(item.record, DocumentPiece):
                continue
            if writer is None:
                writer = ShardWriter(out, f"{part:05}-{len(journal.entries):05}")
                cleanup.callback(writer.abandon)
            writer.add(np.concatenate(pieces) if len(pieces) > 1 else encoded)
            pieces.clear()
            if isinstance(item.record, MendedDocument):
                entry.mended += 1
            if writer.tokens >= settings.shard_tokens:
                journal.add(replace(entry, shard=writer.finish(), after=item.after))
                entry = JournalEntry()
                writer = None
        last_shard = writer.finish() if writer else None
        journal.add(replace(entry, shard=last_shard, after=InputPosition(len(files))))


def _conclude(journals: list[Journal], out: AnyPath, tokenizer: Tokenizer, say: Callable[[str], None]) -> None:
    """Report on the preparation, and write the manifest if all parts are complete."""
    if missing := [part for part, journal in enumerate(journals) if not journal.is_complete]:
        listed = abridged(missing)
        say(f"This part is done. The last to finish writes the manifest. Not done, or changed since: part {listed}")
        return
    entries = [entry for journal in journals for entry in journal.entries]
    shards = [entry.shard for entry in entries if entry.shard]
    dropped = sum((Counter(entry.dropped) for entry in entries), Counter[str]())
    kept = sum(shard.documents for shard in shards)
    say(f"Documents: {kept + dropped.total():,} in = {kept:,} kept + {dropped.total():,} dropped")
    for reason, count in dropped.most_common():
        place = next(entry.first_dropped[reason] for entry in entries if reason in entry.dropped)
        say(f"  {count:,} {reason}; the first is {place}")
    if mended := sum(entry.mended for entry in entries):
        say(f"Mended: {mended:,} document(s) had half a character (a lone surrogate), and now have U+FFFD in its place")
    if not shards:
        raise UserError(
            "every document was dropped." if OVERLAPPING in dropped else "the input has no document with text."
        )
    had_manifest = (out / MANIFEST).exists()
    if not had_manifest:
        names = {shard.name for shard in shards}
        for file in out.iterdir():
            if SHARD_FILE.fullmatch(file.name) and file.name.partition(".")[0] not in names:
                file.unlink()  # It is left from an attempt on other input.
        write_manifest(out, tokenizer, shards, dict(sorted(dropped.items())))
        sync(out)
    state = "was already prepared" if had_manifest else "is ready"
    tokens = sum(shard.tokens for shard in shards)
    say(f"{out} {state}: {tokens:,} tokens in {len(shards):,} shard(s), vocabulary {tokenizer.vocab_size:,}")
