"""The order of samples. It is computed from a sample's number, so it needs no index file and ignores the run's length.

`pick` says which source of a blend a sample comes from, and a `Cursor` says where it lies in that source's tokens.

A source is shuffled in two levels. Its tokens are cut into blocks of a few samples each. Every epoch deals the blocks
to at most 32 pools, so that each pool has blocks from all over the source. It then reads one pool after another, each
in a shuffled order. If a run changes its sequence length or seed, the pools that it has not begun are still whole
blocks of unread text, so they can be cut and shuffled anew without repeating any.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from shardwright.seeds import derive_seed

_FEISTEL_ROUNDS = 6
_MASK_64 = (1 << 64) - 1
_MAX_POOLS = 32
_MIN_BLOCKS_PER_POOL = 4
# A block has the largest of these numbers of samples that gives `_ENOUGH_BLOCKS` blocks, or else the smallest.
_BLOCK_SAMPLES = (64, 32, 16, 8)
_ENOUGH_BLOCKS = 1024


@lru_cache(maxsize=1024)
def _round_keys(key: tuple[int, ...]) -> list[int]:
    return [derive_seed("order", *key, number) for number in range(_FEISTEL_ROUNDS)]


def permute(index: int, size: int, key: tuple[int, ...]) -> int:
    """Return entry `index` of the shuffle of `range(size)` that `key` selects.

    A Feistel network permutes the numbers below the next power of four. Applying it until the result is below `size`,
    which is called cycle walking, permutes `range(size)`, and takes under four passes on average.
    """
    half_bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_key in _round_keys(key):
            # The round function is a 64-bit multiply-xorshift hash, of which only the top bits are used.
            mixed = ((right + round_key) * 0x9E3779B97F4A7C15) & _MASK_64
            mixed = ((mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93) & _MASK_64
            left, right = right, left ^ (mixed >> (64 - half_bits))
        index = (left << half_bits) | right
        if index < size:
            return index


@dataclass(frozen=True)
class Cursor:
    """A position in a source's shuffled order, which points at its next sample. Checkpoints store these fields.

    The source's stream of tokens is cut into samples of `seq_length` + 1 tokens that overlap by one.
    """

    tokens: int  # This is the length of the stream.
    seq_length: int
    seed: int
    stream: int  # Each source of a run has its own number here, and so its own shuffle.
    epoch: int = 0
    turn: int = 0  # This many samples of the epoch come before this one.
    has_pools: bool = True  # Without pools, the stream is shuffled whole.
    # If the length or the seed has changed in this epoch, these keep the pools that the epoch began with.
    block: int | None = None  # This is the size of a block in tokens.
    pool_seed: int | None = None

    @property
    def start(self) -> int:
        """The position of the sample's first token in the stream."""
        pools = self._pools
        pool = bisect_right(pools.first_turns, self.turn) - 1
        first, stop = pools.first_turns[pool : pool + 2]
        key: tuple[int, ...] = (self.seed, self.stream, self.epoch)
        if pools.count > 1:
            key += (pool,)
        return pools.start(pool, permute(self.turn - first, stop - first, key))

    @property
    def epochs(self) -> float:
        """The epochs that have been read, with the fraction of the present one."""
        return self.epoch + self.turn / self._pools.epoch_samples

    def after(self, count: int) -> "Cursor":
        """Return the cursor `count` samples later."""
        beyond_epoch = self.turn + count - self._pools.epoch_samples
        if beyond_epoch < 0:
            return replace(self, turn=self.turn + count)
        epochs, turn = divmod(beyond_epoch, (self.tokens - 1) // self.seq_length)
        return replace(self, epoch=self.epoch + 1 + epochs, turn=turn, block=None, pool_seed=None)

    def adapted(self, seq_length: int, seed: int) -> "Cursor":
        """Return the cursor for another length or seed, at the first pool not yet begun, or else at the next epoch."""
        changed = replace(self, seq_length=seq_length, seed=seed)
        if changed == self or (self.turn == 0 and self.block is None):
            return changed
        pools = self._pools
        changed = replace(changed, block=pools.block, pool_seed=pools.seed)
        next_pool = bisect_left(pools.first_turns, self.turn)
        at_next_pool = replace(changed, turn=changed._pools.first_turns[next_pool])
        return at_next_pool.after(0)  # This moves on to the next epoch if no pool is left.

    @property
    def _pools(self) -> "_Pools":
        """The pools of the present epoch."""
        samples = (self.tokens - 1) // self.seq_length
        block_samples = samples
        if self.has_pools:
            sizes = (size for size in _BLOCK_SAMPLES if samples // size >= _ENOUGH_BLOCKS)
            block_samples = next(sizes, _BLOCK_SAMPLES[-1])
        block = self.block or self.seq_length * block_samples
        seed = self.seed if self.pool_seed is None else self.pool_seed
        return _cached_pools(self.tokens - 1, self.seq_length, block, seed, self.stream, self.epoch)


class _Pools:
    """The `count` pools of one epoch. Every stripe of `count` consecutive blocks gives one block to each pool.

    `labels` is the number of tokens that can be predicted, which is all but the first. `block` is a size in tokens.
    """

    def __init__(self, labels: int, seq_length: int, block: int, seed: int, stream: int, epoch: int) -> None:
        self.block = block
        self.seed = seed
        self._key = (seed, stream, epoch)
        self._seq_length = seq_length
        blocks = -(-labels // block)
        self.count = min(max(blocks // _MIN_BLOCKS_PER_POOL, 1), _MAX_POOLS)
        last_stripe = (blocks - 1) // self.count
        self.first_turns = [0]  # This gets the `turn` at which each pool begins, and then the epoch's length.
        for pool in range(self.count):
            last_block_tokens = min(max(labels - self._block_start(pool, last_stripe), 0), block)
            samples = last_stripe * (block // seq_length) + last_block_tokens // seq_length
            self.first_turns.append(self.first_turns[-1] + samples)
        self.epoch_samples = self.first_turns[-1]

    def _block_start(self, pool: int, stripe: int) -> int:
        rotation = derive_seed("pools", *self._key, stripe)
        return (stripe * self.count + (pool + rotation) % self.count) * self.block

    def start(self, pool: int, sample: int) -> int:
        """Return where a pool's sample starts in the stream. `sample` is its number in the pool before shuffling."""
        stripe, within = divmod(sample, self.block // self._seq_length)
        return self._block_start(pool, stripe) + within * self._seq_length


_cached_pools = lru_cache(maxsize=4096)(_Pools)


def counts(samples: int, weights: Sequence[int]) -> list[int]:
    """Return how many of a blend's first `samples` each source gives."""
    if len(weights) == 1:
        return [samples]
    middle = len(weights) // 2
    first = _share(samples, weights, middle)
    return counts(first, weights[:middle]) + counts(samples - first, weights[middle:])


def pick(index: int, weights: Sequence[int]) -> tuple[int, int]:
    """Return the source of a blend's sample `index`, and how many samples that source gave before it.

    The list of sources is bisected recursively. At each level, the first half gets its share of the samples so far,
    rounded to a whole number. So in any window of samples, a source misses its share by at most one sample per level.
    """
    first = 0
    while len(weights) > 1:
        middle = len(weights) // 2
        before = _share(index, weights, middle)
        if _share(index + 1, weights, middle) > before:
            index = before
            weights = weights[:middle]
        else:
            index -= before
            weights = weights[middle:]
            first += middle
    return first, index


def _share(samples: int, weights: Sequence[int], middle: int) -> int:
    """Return how many of `samples` go to the sources before `middle`, rounded to the nearest whole number."""
    total = sum(weights)
    return (2 * samples * sum(weights[:middle]) + total) // (2 * total)
