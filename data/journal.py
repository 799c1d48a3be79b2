"""What one part of a preparation has made durable, so that it goes on after a kill."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from shardwright.data.encode import InputPosition
from shardwright.data.inputs import InputFile
from shardwright.data.shards import Shard
from shardwright.files import sync, write_json
from shardwright.store.url_path import AnyPath
from shardwright.stored.migrations.corpora import upgrade_shard

FOLDER = ".progress"


@dataclass
class JournalEntry:
    """A stretch of the input, up to `after`, and the shard that it became."""

    shard: Shard | None = None
    after: InputPosition = field(default_factory=InputPosition)
    inputs: str = ""  # This is a digest of the files that this entry, and all before it, came from.
    dropped: dict[str, int] = field(default_factory=dict)  # This counts the dropped documents by reason.
    # This maps each reason to the place of the first document that was dropped for it.
    first_dropped: dict[str, str] = field(default_factory=dict)
    mended: int = 0  # This counts the `MendedDocument`s.

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        shard = Shard(**upgrade_shard(stored["shard"])) if stored["shard"] else None
        return replace(cls(**stored), shard=shard, after=InputPosition(*stored["after"]))


class Journal:
    """The entries that still hold for `files`. Those from a file that has changed since are forgotten."""

    def __init__(self, out: AnyPath, part: int, files: Sequence[InputFile]) -> None:
        self._path = out / FOLDER / f"part-{part:05}.json"
        self._files = files
        self._digests = []  # This gets a digest of every prefix of the files, and then one of the complete list.
        digest = hashlib.sha256()
        for file in files:
            digest.update(f"{file.size} {file.stamp} {file.location}\0".encode(errors="surrogateescape"))
            self._digests.append(digest.hexdigest())
        self._digests.append(f"all of {digest.hexdigest()}")

        self.entries: list[JournalEntry] = []
        stored = json.loads(self._path.read_bytes()) if self._path.exists() else []
        for entry in map(JournalEntry.parse, stored):
            if entry.after.file >= len(self._digests) or entry.inputs != self._digests[entry.after.file]:
                break
            self.entries.append(entry)

    @property
    def position(self) -> InputPosition:
        """The position from which the preparation goes on."""
        return self.entries[-1].after if self.entries else InputPosition()

    @property
    def is_complete(self) -> bool:
        return bool(self.entries) and self.position.file == len(self._files)

    def add(self, entry: JournalEntry) -> None:
        """Append an entry, and make it durable."""
        entry.inputs = self._digests[entry.after.file]
        self.entries.append(entry)
        self.save()

    def save(self) -> None:
        sync(self._path.parent.parent)  # The shards' names must be durable before the journal counts on them.
        write_json(self._path, [asdict(entry) for entry in self.entries])
