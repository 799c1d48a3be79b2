"""Reading a prepared corpus whole, against the checksums of its manifest."""

import hashlib
from collections.abc import Callable

from shardwright.data.shards import MANIFEST, ShardedCorpus, is_prepared
from shardwright.data.storage import forget_open_files, read_range
from shardwright.data.tokenizer import load_tokenizer
from shardwright.errors import UserError, refuse
from shardwright.progress import Progress

_BYTES_AT_ONCE = 1 << 25


def verify(location: str, say: Callable[[str], None]) -> None:
    """Check a corpus, and raise a `UserError` that lists every damaged file."""
    if not is_prepared(location):
        raise UserError(f"{location} has no {MANIFEST}, so it is not a finished corpus.")
    forget_open_files()
    corpus = ShardedCorpus(location)
    problems = []
    done = 0
    if load_tokenizer(location).digest != corpus.tokenizer_digest:
        problems.append(f"the tokenizer in {location} is not the one that made the corpus.")
    total = sum(shard.size for shard in corpus.shards)
    with Progress(total) as progress:
        for number, shard in enumerate(corpus.shards):
            try:
                corpus.index(number)  # This checks the index, and the shard's size.
                digest = hashlib.sha256()
                for start in range(0, shard.size, _BYTES_AT_ONCE):
                    digest.update(read_range(corpus.tar(shard), start, min(start + _BYTES_AT_ONCE, shard.size)))
                if digest.hexdigest() != shard.sha256:
                    problems.append(f"{corpus.tar(shard)} does not match its checksum. Copy it again.")
            except (UserError, OSError) as error:
                problems.append(str(error))
            done += shard.size
            progress.update(done, f"{number + 1:,} of {len(corpus.shards):,} shards checked")
    refuse(f"{location} is damaged", problems)
    say(f"{location} is whole: {len(corpus.shards):,} shard(s) match their checksums")
