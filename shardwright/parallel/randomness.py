"""Dropout masks as a function of (seed, step, sample, layer, element), which makes them the same on every layout.

Each sample has a dropout seed. A forward pass forks it for each layer, and again for each place in the layer that has
dropout. A module that is given no seeds, as outside a run, draws them from PyTorch's generator, which all tensor ranks
must then have seeded alike.
"""

import torch
from torch import Tensor, nn

from shardwright.kernels.dropout import dropout_mask, fork
from shardwright.parallel.groups import Group, rank_in, size_of, tensor_rank
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.seeds import derive_seed

DropoutSeeds = Tensor | None  # The shape is `[batch]`.

# A model forks a sample's seed by a layer's number, or by one of these. Other numbers would give other masks.
EMBEDDING = -1
NEIGHBOR_EMBEDDING = -2
FIRST_MTP_LAYER = -3  # Further MTP layers count down from here.

# A layer forks its seeds by these.
ATTENTION = 0
AFTER_ATTENTION = 1
CROSS_ATTENTION = 2
AFTER_CROSS_ATTENTION = 3
FEED_FORWARD = 4
AFTER_FEED_FORWARD = 5
FIRST_ENCODER_LAYER = 6  # Further layers of RETRO's encoder count up from here.


def sample_seeds(seed: int, step: int, samples: Tensor) -> Tensor:
    """Return the dropout seeds of the samples that have these numbers within the global batch."""
    return fork(derive_seed("dropout", seed, step) >> 31, samples)


def fork_seeds(seeds: DropoutSeeds, number: int) -> DropoutSeeds:
    """Derive independent seeds for each `number`."""
    return None if seeds is None else fork(seeds, number)


def token_seeds(seeds: DropoutSeeds, x: Tensor, sequence_slice: int = 0) -> Tensor:
    """Return a seed for each token of `x`, which is `[seq, ..., batch, features]`.

    `x` is the slice of the whole sequence that has the number `sequence_slice`. Dimensions before the batch, such as
    RETRO's chunks, may be merged with it.
    """
    length = len(x)
    width = x.shape[1:-1].numel()
    if seeds is None:
        seeds = torch.randint(1 << 32, (width,), device=x.device)
    elif width > len(seeds):
        seeds = fork(seeds, torch.arange(width // len(seeds), device=x.device)[:, None]).flatten()
    positions = torch.arange(sequence_slice * length, (sequence_slice + 1) * length, device=x.device)
    return fork(seeds, positions[:, None]).view(x.shape[:-1])


def slice_number(outer: Group, inner: Group) -> int:
    """Return the number of this rank's slice, where the ranks of `inner` split each slice of `outer` further."""
    return rank_in(outer) * size_of(inner) + rank_in(inner)


class Dropout(nn.Module):
    """Dropout on `[seq, ..., batch, features]`, where this rank has the given slices of the sequence and features."""

    def __init__(self, probability: float, sequence_slice: int = 0, feature_slice: int = 0) -> None:
        super().__init__()
        self.probability = probability
        self.sequence_slice = sequence_slice
        self.feature_slice = feature_slice

    def forward(self, x: Tensor, seeds: DropoutSeeds = None) -> Tensor:
        if not (self.training and self.probability):
            return x
        features = x.shape[-1]
        rows = token_seeds(seeds, x, self.sequence_slice)
        return dropout_mask(self.probability, rows, features, self.feature_slice * features).apply(x)


def seed_generator(config: ModelParallelConfig, device: torch.device, *pass_id: int) -> None:
    """Seed PyTorch's generator for one forward pass, so that a plugin which draws from it resumes exactly.

    Tensor ranks that each hold the whole residual stream share a seed. Those that hold slices of the sequence do not.
    """
    seed = derive_seed("dropout", *pass_id, tensor_rank(config) if config.sequence_parallel else 0)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
