"""Dropout masks as a function of (seed, step, sample, layer, element), and so the same on every layout.

Each sample has a key, which a pass hands down and forks for each layer and each place in a layer. A module that gets
no keys, as outside a run, draws them from PyTorch's generator, which tensor ranks must have seeded alike.
"""

import torch
from torch import Tensor, nn

from shardwright.kernels.dropout import dropout_mask, fork
from shardwright.parallel.groups import Group, rank_in, size_of, tensor_rank
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.seeds import derive_seed

Keys = Tensor | None  # `[batch]`
EMBEDDING, NEIGHBOR_WORDS, FIRST_MTP = -1, -2, -3  # what a model forks its keys by, beside its layers' numbers


def sample_keys(seed: int, step: int, samples: Tensor) -> Tensor:
    """From their numbers within the global batch."""
    return fork(derive_seed("dropout", seed, step) >> 31, samples)


def forked(keys: Keys, number: int) -> Keys:
    return None if keys is None else fork(keys, number)


def keys_of_rows(keys: Keys, like: Tensor, part: int = 0) -> Tensor:
    """One for each row of `like`, which is the `part`-th slice of a sequence, as `[seq, ..., batch, features]`.

    Dimensions before the batch, such as RETRO's chunks, may be merged with it.
    """
    length, width, device = len(like), like.shape[1:-1].numel(), like.device
    if keys is None:
        keys = torch.randint(1 << 32, (width,), device=device)
    elif width > len(keys):
        keys = fork(keys, torch.arange(width // len(keys), device=device)[:, None]).flatten()
    positions = torch.arange(part * length, (part + 1) * length, device=device)
    return fork(keys, positions[:, None]).view(like.shape[:-1])


def part_in(outer: Group, inner: Group) -> int:
    """The number of this rank's slice, where the ranks of `inner` split each slice of `outer` further."""
    return rank_in(outer) * size_of(inner) + rank_in(inner)


class Dropout(nn.Module):
    """Of `[seq, ..., batch, features]`, where this rank has the slices of these numbers."""

    def __init__(self, probability: float, sequence_part: int = 0, feature_part: int = 0) -> None:
        super().__init__()
        self.probability, self.sequence_part, self.feature_part = probability, sequence_part, feature_part

    def forward(self, x: Tensor, keys: Keys = None) -> Tensor:
        if not (self.training and self.probability):
            return x
        rows, features = keys_of_rows(keys, x, self.sequence_part), x.shape[-1]
        return dropout_mask(self.probability, rows, features, self.feature_part * features).apply(x)


def seed_generator(config: ModelParallelConfig, device: torch.device, *place: int) -> None:
    """For a plugin that draws from it in the forward pass which `place` identifies, so that a resume is exact.

    Tensor ranks that each hold the whole residual stream share a seed. Those that hold slices of the sequence do not.
    """
    seed = derive_seed("dropout", *place, tensor_rank(config) if config.sequence_parallel else 0)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
