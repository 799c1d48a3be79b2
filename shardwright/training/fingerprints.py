"""Hashes of tensors' bits that do not depend on the layout. All ranks call these together.

A tensor's is the sum of each element's bits times an odd number for its row and one for its column, modulo 2⁶⁴. So
the hashes of its pieces add up to it, and a change of any one element changes it.
"""

import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.errors import SharedError
from shardwright.kernels.dropout import fork
from shardwright.parallel.host_groups import host_group
from shardwright.parallel.placement import Piece, pieces_of
from shardwright.parallel.world import gather
from shardwright.seeds import derive_seed
from shardwright.training.trainer import Trainer

_INTEGERS = {2: torch.int16, 4: torch.int32}
_DIGITS = 4  # hexadecimal, of a tensor's gradient and of its weights in each step's record
_NAMED = 5


class _Hasher:
    def __init__(self, pieces: Iterable[Piece], device: torch.device) -> None:
        numbers = torch.arange(max((max(piece.shape) for piece in pieces), default=1), device=device)
        self._rows, self._columns = ((fork(2 * n, numbers) << 31) ^ fork(2 * n + 1, numbers) | 1 for n in range(2))

    def __call__(self, piece: Piece) -> Tensor:
        bits, (rows, *columns) = piece.values.view(_INTEGERS[piece.values.element_size()]), piece.slices
        return ((bits * self._columns[columns[0]]).sum(1) if columns else bits).mul(self._rows[rows]).sum()


def computed_with(device: torch.device) -> dict[str, str]:
    """What decides a step's bits beside the config."""
    cpu = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
    releases = {name: version(name) for name in ("shardwright", "megatron-core")}
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return {"device": kind, "torch": str(torch.__version__), **releases}


class Fingerprints:
    def __init__(self, trainer: Trainer) -> None:
        self._device, pieces = trainer.world.device, trainer.optimizer.pieces
        self._gradients, self._weights = ([x for x in pieces(kind) if not x.is_copy] for kind in ("grad", "weight"))
        self._names = sorted(set[str]().union(*gather({piece.name for piece in self._weights})))
        self._places = {name: place for place, name in enumerate(self._names)}
        self._hash = _Hasher(self._weights, self._device)

    def observe(self) -> Callable[[], dict[str, Any]]:
        """An `Observer`."""
        of_gradients = self._own(self._gradients)

        def after_update() -> dict[str, Any]:
            hashes = torch.stack([of_gradients, self._own(self._weights)], 1)
            dist.all_reduce(hashes)
            pairs = hashes.tolist()
            short = (f"{derive_seed(each) % 16**_DIGITS:0{_DIGITS}x}" for pair in pairs for each in pair)
            whole = derive_seed(*(weights for _, weights in pairs))
            return {"fingerprint": f"{whole:016x}", "tensor_fingerprints": "".join(short)}

        return after_update

    def _own(self, pieces: Sequence[Piece]) -> Tensor:
        hashes = torch.zeros(len(self._names), dtype=torch.int64, device=self._device)
        for piece in pieces:
            hashes[self._places[piece.name]] += self._hash(piece)
        return hashes

    def differing(self, ours: str, theirs: str) -> tuple[list[str], list[str]]:
        """By two `tensor_fingerprints`, the tensors whose gradients differ, and those whose weights do."""
        cuts = [slice(at, at + _DIGITS) for at in range(0, len(ours), _DIGITS)]
        gradients, weights = (
            [name for name, cut in zip(self._names, cuts[kind::2], strict=True) if ours[cut] != theirs[cut]]
            for kind in range(2)
        )
        return gradients, weights


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)


def compare_replicas(trainer: Trainer) -> None:
    """Raise an error that names the ranks whose copy of a weight differs from the others'.

    No checkpoint may be under way, since this shares the sockets that the leader has for saving.
    """
    world, copies = trainer.world, defaultdict[tuple[Any, ...], list[Piece]](list)
    if world.layout.world_size == 1:
        return
    for piece in trainer.optimizer.pieces("weight"):
        copies[piece.name, "master"].append(piece)
    if world.layout.shard != "full":  # whose model has no weights between passes
        trainer.pipeline.parameter_all_gather.finish()
        for piece in (piece for stage in trainer.stages for piece in pieces_of(stage)):
            copies[piece.name, "model"].append(piece)
    hasher = _Hasher((piece for pieces in copies.values() for piece in pieces), world.device)
    hashes = [sum(map(hasher, pieces), torch.zeros((), dtype=torch.int64)) for pieces in copies.values()]
    # Ranks that have the same rectangles of a tensor are its replicas.
    keys = [(*key, pieces[0].offsets, sum(x.values.numel() for x in pieces)) for key, pieces in copies.items()]
    own = dict(zip(keys, torch.stack(hashes).tolist() if hashes else [], strict=True))
    ranks: list[Any] = [None] * world.layout.world_size
    dist.gather_object((platform.node(), own), ranks if world.is_leader else None, group=host_group("saving"))
    if found := gather("; ".join(_disagreements(ranks)) if world.is_leader else None)[0]:
        raise SharedError(found)


def _disagreements(ranks: Sequence[tuple[str, dict[tuple[Any, ...], int]]]) -> Iterator[str]:
    holders, tensors = defaultdict[tuple[Any, ...], dict[int, int]](dict), defaultdict[str, list[str]](list)
    for rank, (_, hashes) in enumerate(ranks):
        for key, value in hashes.items():
            holders[key][rank] = value
    for (name, *_), values in holders.items():
        usual, count = Counter(values.values()).most_common(1)[0]
        if count < len(values):
            has_majority = 2 * count > len(values)
            odd = [f"rank {r} on {ranks[r][0]}" for r, value in values.items() if value != usual or not has_majority]
            whom = "the other replicas'" if has_majority else "each other"
            tensors[f"the weights of {listed(odd)} differ from {whom}"].append(name)
    return (f"{who} in {listed(sorted(set(names)))}" for who, names in tensors.items())
