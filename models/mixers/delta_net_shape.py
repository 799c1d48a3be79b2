"""The sizes of a layer of linear attention, which its kind works out and its module reads."""

from typing import NamedTuple


class DeltaNetShape(NamedTuple):
    """The sizes of a whole layer. Consecutive value heads share a key head, which has a query too."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def values_per_key(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size
