"""The order of samples: computed from a sample's number, never stored, and blind to the run's length."""

from collections.abc import Sequence
from functools import lru_cache

from shardwright.seeds import derive_seed

_ROUNDS = 6
_WORD = (1 << 64) - 1


@lru_cache(maxsize=1024)
def _round_keys(key: tuple[int, ...]) -> list[int]:
    return [derive_seed("order", *key, number) for number in range(_ROUNDS)]


def permute(index: int, size: int, key: tuple[int, ...]) -> int:
    """Entry `index` of the shuffle of `range(size)` that `key` selects.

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


def pick(index: int, weights: Sequence[int]) -> tuple[int, int]:
    """The source of a blend's sample `index`, and how many samples that source gave before it.

    The sources are halved again and again, and each time the first half gets the whole number of samples
    that is nearest its share. So in any window a source is within one sample per halving of its share.
    """
    first = 0
    while len(weights) > 1:
        middle = len(weights) // 2
        before = _share(index, weights, middle)
        if _share(index + 1, weights, middle) > before:
            index, weights = before, weights[:middle]
        else:
            index, weights, first = index - before, weights[middle:], first + middle
    return first, index


def _share(samples: int, weights: Sequence[int], middle: int) -> int:
    total = sum(weights)
    return (2 * samples * sum(weights[:middle]) + total) // (2 * total)
