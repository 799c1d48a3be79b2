"""First weights that do not depend on the layout."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config
from shardwright.errors import UserError
from shardwright.parallel.placement import Declaration, Matrices, Normal, Piece, pieces_of
from shardwright.seeds import derive_seed

TILE = 256  # rows and columns; another value would give every seed other weights

InitMethod = Callable[[Tensor], object]


def widening(config: Config) -> float:
    """Under muP, how many times as wide the model is as the one that its settings were tuned on."""
    return config.model.hidden_size / (config.optim.mup_base_width or config.model.hidden_size)


@dataclass(frozen=True)
class Initializer:
    """Fills pieces as their parameters declare. A caller's methods replace the two kinds of `Normal`."""

    model: ModelConfig
    seed: int
    init_method: InitMethod | None = None
    scaled_init_method: InitMethod | None = None
    widening: float = 1.0

    @torch.no_grad()
    def fill(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if piece.declared is None or (init := piece.declared.init) is None:
                raise UserError(f"the vector {piece.name} has no first value. Build it with init=0 or init=1.")
            if isinstance(init, Normal):
                self._normal(piece, init, piece.declared)
            elif callable(init):
                self._from_whole(piece, init)
            else:
                piece.values.fill_(init)

    def _normal(self, piece: Piece, init: Normal, declared: Declaration) -> None:
        method, std = self.init_method, self.model.init_method_std
        if init.is_projection:
            method, std = self.scaled_init_method, std / math.sqrt(2 * self.model.num_layers)
        if declared.reads(self.model.hidden_size):  # the output layer and routers start smaller still
            std /= math.sqrt(self.widening) if declared.matrices else self.widening

        def whole() -> Tensor:
            """A caller's method may depend on the shape, as Xavier's does, so it gets one whole layer or expert."""
            values = torch.empty(piece.shape, dtype=torch.float32, device="cpu")
            for matrix in values.chunk((declared.matrices or Matrices()).experts):
                cast(InitMethod, method)(matrix)
            return values

        return self._from_whole(piece, whole) if method else fill_normal(piece, self.seed, std)

    def _from_whole(self, piece: Piece, whole: Callable[[], Tensor]) -> None:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(derive_seed(self.seed, piece.name))
            piece.values.copy_(whole().reshape(piece.shape)[piece.slices])


def fill_normal(piece: Piece, seed: int, std: float) -> None:
    """Draw just the tiles that `piece` overlaps, each from (seed, tensor name, tile)."""
    if len(piece.shape) == 1:
        piece = replace(piece, offsets=(*piece.offsets, 0), values=piece.values[:, None])
    rows, columns = (range(part.start // TILE, math.ceil(part.stop / TILE)) for part in piece.slices)
    tiles = np.empty((len(rows), TILE, len(columns), TILE), np.float32)
    for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
        # NumPy's generator, since PyTorch's keeps 32 bits of a seed: a large model would repeat tiles.
        generator = np.random.Generator(np.random.PCG64(derive_seed(seed, piece.name, row, column)))
        tiles[i, :, j] = generator.standard_normal((TILE, TILE), dtype=np.float32)
    (top, left), (height, width) = (at % TILE for at in piece.offsets), piece.values.shape
    piece.values.copy_(
        torch.from_numpy(tiles).view(len(rows) * TILE, -1)[top : top + height, left : left + width] * std
    )


def fill_like_linear(*layers: nn.Module) -> None:
    """Matrices with the variance of `nn.Linear`'s, from PyTorch's generator. Biases stay zero."""
    for layer in layers:
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        for piece in pieces_of(layer):
            if len(piece.shape) == 2:
                fill_normal(piece, seed, (3 * piece.shape[1]) ** -0.5)
