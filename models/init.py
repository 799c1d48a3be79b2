"""Initial weights that do not depend on the layout."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config
from shardwright.errors import UserError
from shardwright.parallel.placement import Declaration, Matrices, Normal, Piece, pieces_of
from shardwright.seeds import derive_seed

TILE = 256  # Weights are drawn in square tiles of this size. Another size would give every seed other weights.

InitMethod = Callable[[Tensor], object]


def width_multiplier(config: Config) -> float:
    """Return muP's width multiplier: the hidden size divided by the one that the settings were tuned on."""
    return config.model.hidden_size / (config.optim.mup_base_width or config.model.hidden_size)


@dataclass(frozen=True)
class Initializer:
    """Fills pieces of parameters as those declare.

    A caller's `init_method` replaces `Normal()`, and `scaled_init_method` replaces `Normal(is_projection=True)`.
    """

    model: ModelConfig
    seed: int
    init_method: InitMethod | None = None
    scaled_init_method: InitMethod | None = None
    width_multiplier: float = 1.0

    @torch.no_grad()
    def fill(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if piece.declared is None or piece.declared.init is None:
                raise UserError(f"the vector {piece.name} has no first value. Build it with init=0 or init=1.")
            init = piece.declared.init
            if isinstance(init, Normal):
                self._fill_normal(piece, init, piece.declared)
            elif callable(init):
                self._fill_from_whole(piece, init)
            else:
                piece.values.fill_(init)

    def _fill_normal(self, piece: Piece, init: Normal, declared: Declaration) -> None:
        method = self.scaled_init_method if init.is_projection else self.init_method
        if method:
            self._fill_from_whole(piece, partial(_whole_by_method, method, piece.shape, declared))
            return
        std = self.model.init_method_std
        if init.is_projection:
            std /= math.sqrt(2 * self.model.num_layers)
        if declared.scales_with_width(self.model.hidden_size):
            # muP scales hidden matrices by the square root, and the output layer and the routers by the multiplier.
            std /= math.sqrt(self.width_multiplier) if declared.matrices else self.width_multiplier
        fill_normal(piece, self.seed, std)

    def _fill_from_whole(self, piece: Piece, make_whole: Callable[[], Tensor]) -> None:
        """Make the whole tensor on the CPU, with a generator that is seeded by its name, and copy the piece's part."""
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(derive_seed(self.seed, piece.name))
            piece.values.copy_(make_whole().reshape(piece.shape)[piece.slices])


def _whole_by_method(method: InitMethod, shape: tuple[int, ...], declared: Declaration) -> Tensor:
    """Apply a caller's method. It may depend on the shape, as Xavier's does, so it gets one whole layer or expert."""
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    for matrix in values.chunk((declared.matrices or Matrices()).experts):
        method(matrix)
    return values


def fill_normal(piece: Piece, seed: int, std: float) -> None:
    """Draw just the tiles that `piece` overlaps, each from the seed, the tensor's name and the tile's place."""
    if len(piece.shape) == 1:
        piece = replace(piece, offsets=(*piece.offsets, 0), values=piece.values[:, None])
    tile_rows, tile_columns = (range(span.start // TILE, math.ceil(span.stop / TILE)) for span in piece.slices)
    tiles = np.empty((len(tile_rows), TILE, len(tile_columns), TILE), np.float32)
    for (i, row), (j, column) in itertools.product(enumerate(tile_rows), enumerate(tile_columns)):
        # PyTorch's generator keeps only 32 bits of a seed, so with it a large model would repeat tiles.
        generator = np.random.Generator(np.random.PCG64(derive_seed(seed, piece.name, row, column)))
        tiles[i, :, j] = generator.standard_normal((TILE, TILE), dtype=np.float32)
    drawn = torch.from_numpy(tiles).view(len(tile_rows) * TILE, -1)
    top, left = (offset % TILE for offset in piece.offsets)
    height, width = piece.values.shape
    piece.values.copy_(drawn[top : top + height, left : left + width] * std)


def fill_like_linear(*layers: nn.Module) -> None:
    """Draw the layers' matrices with the variance of `nn.Linear`, seeded by PyTorch's generator. Biases stay zero."""
    for layer in layers:
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        for piece in pieces_of(layer):
            if len(piece.shape) == 2:
                fill_normal(piece, seed, (3 * piece.shape[1]) ** -0.5)
