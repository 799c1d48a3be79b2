"""The order of samples. It is computed from a sample's number, is never stored, and ignores the run's length."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from shardwright.seeds import derive_seed

_ROUNDS = 6
_WORD = (1 << 64) - 1
_MOST_POOLS = 32
_FEWEST_BLOCKS_A_POOL = 4
_BLOCK_SAMPLES = (64, 32, 16, 8)  # A block has the first of these numbers of samples that gives enough blocks.
_ENOUGH_BLOCKS = 1024


@lru_cache(maxsize=1024)
def _round_keys(key: tuple[int, ...]) -> list[int]:
    return [derive_seed("order", *key, number) for number in range(_ROUNDS)]


def permute(index: int, size: int, key: tuple[int, ...]) -> int:
    """Return entry `index` of the shuffle of `range(size)` that `key` selects.

    A Feistel network shuffles the enclosing power of four. Applying it until the result is below `size`
    shuffles just those, in under four passes on average.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_key in _round_keys(key):
            mixed = (right + round_key) * 0x9E3779B97F4A7C15 & _WORD
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _WORD
            left, right = right, left ^ mixed >> 64 - half
        index = left << half | right
        if index < size:
            return index


@dataclass(frozen=True)
class Cursor:
    """A source's next sample. Its stream is cut into samples of `seq_length` + 1 tokens that overlap by one.

    An epoch deals the stream's blocks to pools, each of which gets blocks from all over it, and shuffles one pool after
    another. So what has been read lies in whole blocks, and the other pools can be cut into samples of another length.
    """

    tokens: int
    seq_length: int
    seed: int
    stream: int  # a number that gives each source of a run an order of its own
    epoch: int = 0
    turn: int = 0  # the sample's number within the epoch
    has_pools: bool = True  # Without pools, the stream is shuffled whole.
    # If the length or the seed has changed in this epoch, these keep the pools that the epoch began with.
    block: int | None = None  # in tokens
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
        return replace(changed, turn=changed._pools.first_turns[next_pool]).after(0)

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
    """The pools of one epoch. Every stripe of `count` consecutive blocks gives one block to each pool."""

    def __init__(self, labels: int, seq_length: int, block: int, seed: int, stream: int, epoch: int) -> None:
        self.block = block
        self.seed = seed
        self._key = (seed, stream, epoch)
        self._seq_length = seq_length
        blocks = -(-labels // block)
        self.count = min(max(blocks // _FEWEST_BLOCKS_A_POOL, 1), _MOST_POOLS)
        last_stripe = (blocks - 1) // self.count
        self.first_turns = [0]  # the number of each pool's first sample, followed by the epoch's length
        for pool in range(self.count):
            last_block_tokens = min(max(labels - self._block_start(pool, last_stripe), 0), block)
            samples = last_stripe * (block // seq_length) + last_block_tokens // seq_length
            self.first_turns.append(self.first_turns[-1] + samples)
        self.epoch_samples = self.first_turns[-1]

    def _block_start(self, pool: int, stripe: int) -> int:
        rotation = derive_seed("pools", *self._key, stripe)
        return (stripe * self.count + (pool + rotation) % self.count) * self.block

    def start(self, pool: int, sample: int) -> int:
        """Return the position in the stream of a pool's sample, as they are numbered before shuffling."""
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

    The sources are halved again and again, and each time the first half gets the whole number of samples
    that is nearest its share. So in any window a source is within one sample per halving of its share.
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
