"""Hashes of tensors' bits that do not depend on the layout. All ranks call these together.

A tensor's hash is the sum of each element's bits times an odd number for its row and one for its column, modulo 2⁶⁴.
So the hashes of its pieces add up to it, and a change of any one element changes it.
"""

import platform
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.kernels.dropout import fork
from shardwright.parallel.placement import Piece
from shardwright.seeds import derive_seed
from shardwright.training.trainer import Trainer

_INTEGER_DTYPE_BY_SIZE = {2: torch.int16, 4: torch.int32}
_HEX_DIGITS = 4  # A step's record has this many digits for each tensor's gradient, and as many for its weights.
_MAX_LISTED_NAMES = 5


class PieceHasher:
    """Hashes the pieces of vectors and matrices that are no larger than those of `pieces`."""

    def __init__(self, pieces: Iterable[Piece], device: torch.device) -> None:
        longest_side = max((max(piece.shape) for piece in pieces), default=1)
        indices = torch.arange(longest_side, device=device)
        self._row_factors = ((fork(0, indices) << 31) ^ fork(1, indices)) | 1
        self._column_factors = ((fork(2, indices) << 31) ^ fork(3, indices)) | 1

    def __call__(self, piece: Piece) -> Tensor:
        """Return the piece's term of its tensor's hash, as an int64 scalar."""
        bits = piece.values.view(_INTEGER_DTYPE_BY_SIZE[piece.values.element_size()])
        rows, *columns = piece.slices
        row_sums = (bits * self._column_factors[columns[0]]).sum(1) if columns else bits
        return row_sums.mul(self._row_factors[rows]).sum()


def computed_with(device: torch.device) -> dict[str, str]:
    """Describe what decides a step's bits beside the config: the device and the releases of the libraries."""
    if device.type == "cuda":
        device_name = torch.cuda.get_device_name(device)
    else:
        device_name = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
    releases = {name: version(name) for name in ("shardwright", "megatron-core")}
    return {"device": device_name, "torch": str(torch.__version__), **releases}


class Fingerprints:
    """Hashes every gradient and weight in each step of a deterministic run, so that a replay can be compared."""

    def __init__(self, trainer: Trainer) -> None:
        self._device = trainer.world.device
        self._gradients = [piece for piece in trainer.optimizer.pieces("grad") if not piece.is_copy]
        self._weights = [piece for piece in trainer.optimizer.pieces("weight") if not piece.is_copy]
        names_by_rank = trainer.world.gather({piece.name for piece in self._weights})
        self._names = sorted(set[str]().union(*names_by_rank))
        self._index_of_name = {name: index for index, name in enumerate(self._names)}
        self._hasher = PieceHasher(self._weights, self._device)

    def observe(self) -> Callable[[], dict[str, Any]]:
        """Hash the gradients, as an `Observer`. The returned function hashes the updated weights, and gives metrics.

        `fingerprint` covers all weights. `tensor_fingerprints` has a short hash of each tensor's gradient and then of
        its weights, in the order of the tensors' names.
        """
        gradient_hashes = self._local_hashes(self._gradients)

        def after_update() -> dict[str, Any]:
            hashes = torch.stack([gradient_hashes, self._local_hashes(self._weights)], 1)  # [tensors, 2]
            dist.all_reduce(hashes)
            pairs = hashes.tolist()
            fingerprint = derive_seed(*(weight_hash for _, weight_hash in pairs))
            short_hashes = "".join(
                _shorten(gradient_hash) + _shorten(weight_hash) for gradient_hash, weight_hash in pairs
            )
            return {"fingerprint": f"{fingerprint:016x}", "tensor_fingerprints": short_hashes}

        return after_update

    def _local_hashes(self, pieces: Sequence[Piece]) -> Tensor:
        """Return this rank's terms of all tensors' hashes, as `[tensors]`."""
        hashes = torch.zeros(len(self._names), dtype=torch.int64, device=self._device)
        for piece in pieces:
            hashes[self._index_of_name[piece.name]] += self._hasher(piece)
        return hashes

    def differing(self, ours: str, theirs: str) -> tuple[list[str], list[str]]:
        """Compare two `tensor_fingerprints`. Return the tensors whose gradients differ, and those whose weights do."""
        spans = [slice(offset, offset + _HEX_DIGITS) for offset in range(0, len(ours), _HEX_DIGITS)]
        differs = [ours[span] != theirs[span] for span in spans]
        gradients = [name for name, is_different in zip(self._names, differs[0::2], strict=True) if is_different]
        weights = [name for name, is_different in zip(self._names, differs[1::2], strict=True) if is_different]
        return gradients, weights


def _shorten(tensor_hash: int) -> str:
    return f"{derive_seed(tensor_hash) % 16**_HEX_DIGITS:0{_HEX_DIGITS}x}"


def listed(names: Sequence[str]) -> str:
    """Join the first few names for a message, and count the rest."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES} more"
    return text
