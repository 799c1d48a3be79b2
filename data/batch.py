"""What a model is given in a step. Nothing here imports torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

PADDING = -1  # This stands in the place of a token or of a document's number.
IGNORED = -1  # The loss does not count a label with this value.

T = TypeVar("T")


@dataclass(frozen=True)
class Batch(Generic[T]):
    """The inputs and labels of a sample, a micro-batch or a step.

    The arrays are `[seq]` in a sample, `[seq, batch]` in a micro-batch, and `[micro-batches, seq, batch]` in a step.
    `labels` has the token that follows each of `tokens`. `documents` numbers packed examples, which then do not see
    each other, and is negative at padding. `extras` may have any shape in the place of `seq`.
    """

    tokens: T
    labels: T
    documents: T | None = None
    extras: Mapping[str, T] = field(default_factory=dict)

    def map(self, function: Callable[[T], Any]) -> "Batch[Any]":
        """Return a batch with `function` applied to every array."""
        return _combined([self], lambda arrays: function(arrays[0]))

    def __getitem__(self: "Batch[Any]", index: Any) -> "Batch[T]":
        return self.map(lambda array: array[index])

    @property
    def real_tokens(self: "Batch[Any]") -> Any:
        """The number of tokens that are not padding."""
        return np.prod(self.tokens.shape).item() if self.documents is None else (self.documents >= 0).sum()


def next_token_sample(window: np.ndarray) -> Batch[np.ndarray]:
    """Make a sample for next-token prediction from `seq` + 1 tokens, which may end in padding."""
    window = window.astype(np.int64)  # A corpus's own type has no room for `IGNORED`.
    return Batch(np.maximum(window[:-1], 0), window[1:])


def stacked(samples: Sequence[Batch[np.ndarray]], micro_batch_size: int) -> Batch[np.ndarray]:
    """Stack samples of `[seq]` into a step's batch of `[micro-batches, seq, batch]`."""

    def stack(arrays: list[np.ndarray]) -> np.ndarray:
        rows = np.array(arrays, np.int64 if arrays[0].dtype.kind in "iu" else None)
        return np.ascontiguousarray(np.moveaxis(rows.reshape(-1, micro_batch_size, *arrays[0].shape), 1, -1))

    return _combined(samples, stack)


def _combined(batches: Sequence[Batch[Any]], combine: Callable[[list[Any]], Any]) -> Batch[Any]:
    """Make one batch by calling `combine` on the list of the batches' arrays, for every field."""
    return Batch(
        combine([batch.tokens for batch in batches]),
        combine([batch.labels for batch in batches]),
        None if batches[0].documents is None else combine([batch.documents for batch in batches]),
        {name: combine([batch.extras[name] for batch in batches]) for name in batches[0].extras},
    )
