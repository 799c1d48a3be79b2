"""Which tensors of a traced pass take memory on a GPU, and from when to when.

Uncompiled, each lives until PyTorch frees it. A compiled part stores only what goes into or comes out of a kernel that
the compiler cannot fuse, what leaves the part, and sums. It computes all else again from those, wherever it is needed.
"""

import sys
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.plan.operators import OperatorMode, is_collective, is_matmul, name_of, tensors_in

_UNFUSED = {"sort", "topk", "cumsum", "scatter", "index_put", "index_add", "repeat_interleave"}
_META = torch.device("meta")


class Place(NamedTuple):
    part: Hashable
    is_compiled: bool


@dataclass(eq=False)
class Storage:
    size: int
    place: Place
    made: int  # times count operators
    is_stored: bool
    sources: list["Storage"] = field(default_factory=list)
    used: int = 0
    freed: int = sys.maxsize


class Recorder(OperatorMode):
    """Set `place` as the forward pass goes. An operator of the backward pass has the place of the one it undoes."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place, self.parts, self._storages = place, list[Hashable](), list[Storage]()
        self._live, self._places = dict[int, Storage](), dict[int, Place]()

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default:  # the host reads a value, and there is none
            return 0
        if is_matmul(operator) and "out" in kwargs:  # torch 2.11 cannot work out the shape of `addmm` with a dtype
            result = kwargs["out"]
        else:
            result = operator(*args, **kwargs | ({"device": _META} if "device" in kwargs else {}))
        place, now = self._place_now(), len(self.parts)
        self.parts.append(place.part)
        if operator.is_view:
            return result
        inputs = tensors_in(args, kwargs)
        read = [self._live[key] for each in inputs if (key := id(each.untyped_storage())) in self._live]
        is_fused = place.is_compiled and not (
            is_matmul(operator) or is_collective(operator) or name_of(operator) in _UNFUSED
        )
        for storage in read:
            storage.used = now
            storage.is_stored |= not is_fused or storage.place.part != place.part
        largest = max((each.numel() for each in inputs), default=0)
        for tensor in tensors_in(result):
            is_sum = 8 * tensor.numel() <= largest
            written = self._storage(tensor, place, not is_fused or is_sum, inputs)
            if written is not None:
                written.sources += [each for each in read if each is not written]
        return result

    def _storage(self, tensor: Tensor, place: Place, is_stored: bool, inputs: list[Tensor]) -> Storage | None:
        """None for what was there before the pass, such as a gradient buffer."""
        memory = tensor.untyped_storage()
        if id(memory) not in self._live and all(each.untyped_storage() is not memory for each in inputs):
            now = len(self.parts) - 1
            self._storages.append(Storage(memory.nbytes(), place, now, is_stored, used=now))
            self._live[id(memory)] = self._storages[-1]
            weakref.finalize(memory, self._free, id(memory))
        return self._live.get(id(memory))

    def _free(self, key: int) -> None:
        self._live.pop(key).freed = len(self.parts) - 1

    def _place_now(self) -> Place:
        if (node := torch._C._current_autograd_node()) is None:
            place = Place(self.place.part, self.place.is_compiled and not _is_kept_from_the_compiler())
            self._places.setdefault(torch.autograd._get_sequence_nr() - 1, place)
            return place
        self.place = self._places.get(node._sequence_nr(), self.place)  # type: ignore[attr-defined]
        return self.place

    def stored(self) -> list[tuple[Storage, int]]:
        """Each with the last time at which it is there."""
        for storage in reversed(self._storages):
            if not storage.is_stored:
                for source in storage.sources:
                    source.used = max(source.used, storage.used)
        ends = (each.used if each.place.is_compiled else max(each.used, each.freed) for each in self._storages)
        return [(each, end) for each, end in zip(self._storages, ends, strict=True) if each.is_stored]


def _is_kept_from_the_compiler() -> bool:
    """Whether the model's code that called this operator runs under `torch.compiler.disable`."""
    frame, is_in_model = sys._getframe(), False
    while frame := frame.f_back:  # type: ignore[assignment]
        module = frame.f_globals["__name__"]
        if is_in_model and module == "torch._dynamo.eval_frame":
            return True
        is_in_model |= not module.startswith(("torch.", "shardwright.plan."))
    return False
