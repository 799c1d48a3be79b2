"""Which tensors of a traced pass take memory on a GPU, and from when to when.

Uncompiled, each lives until PyTorch frees it. A compiled part stores only what goes into or comes out of a kernel that
the compiler cannot fuse, what leaves the part, and reductions. It computes all else again from those, where needed.
It keeps a cheap tensor for the backward pass only if such a kernel reads it there, and with pointwise recomputation,
not even then.
"""

import sys
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.plan.operators import OperatorMode, is_collective, is_matmul, name_of, tensors_in

# The compiler fuses neither these operators, nor matmuls and collectives.
_UNFUSED = {"sort", "topk", "cumsum", "scatter", "index_put", "index_add", "repeat_interleave"}
_REDUCTION_RATIO = 8  # A result that is this many times smaller than an input counts as a reduction.
# The expert dispatch runs outside the compiler, and compiles the code of these modules by itself.
_COMPILED_APART = ("shardwright.models.ffn.moe.experts", "shardwright.models.ffn.moe.permutation")
_META = torch.device("meta")


class Place(NamedTuple):
    """The part of the model that an operator runs in."""

    part: Hashable
    is_compiled: bool


@dataclass(eq=False)
class Storage:
    """The life of one tensor's memory. A time is the number of an operator in the trace."""

    size: int
    place: Place
    made: int
    is_stored: bool  # False if a compiled kernel would keep it in registers
    sources: list["Storage"] = field(default_factory=list)  # what it is computed from
    is_cheap: bool = False  # True if a compiled kernel computes it, and only its own part reads it
    is_product: bool = False  # True if a matmul computes it
    uses: list[int] = field(default_factory=list)
    last_used: int = 0
    last_unfused_use: int = 0
    freed: int = sys.maxsize


class Recorder(OperatorMode):
    """Records the storages that the operators of a pass on meta tensors create and read.

    Set `place` as the forward pass goes. An operator of the backward pass has the place of the one that it undoes.
    """

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place = place
        self.parts: list[Hashable] = []  # the part of each operator so far
        self._storages: list[Storage] = []
        self._live: dict[int, Storage] = {}  # by the `id` of PyTorch's storage
        self._node_places: dict[int, Place] = {}  # by the sequence number of an autograd node

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default:  # The host reads a value, and there is none.
            return 0
        if is_matmul(operator) and "out" in kwargs:  # torch 2.11 cannot work out the shape of `addmm` with a dtype.
            result = kwargs["out"]
        elif "device" in kwargs:
            result = operator(*args, **kwargs | {"device": _META})
        else:
            result = operator(*args, **kwargs)
        place = self._current_place()
        self.parts.append(place.part)
        if not operator.is_view:
            self._record(operator, place, tensors_in(args, kwargs), tensors_in(result))
        return result

    def lifetimes(self, backward_start: int, recomputes_pointwise: bool) -> Iterator[tuple[Storage, int, int]]:
        """Yield the first and the last time of each period in which a storage takes memory."""
        needed_until = {storage: storage.last_used for storage in self._storages}
        for storage in reversed(self._storages):
            is_worth_keeping = storage.last_unfused_use >= backward_start and not recomputes_pointwise
            is_recomputed = storage.is_cheap and storage.made < backward_start and not is_worth_keeping
            if is_recomputed or not storage.is_stored:  # Its sources must live until it is computed again.
                for source in storage.sources:
                    needed_until[source] = max(needed_until[source], needed_until[storage])
            if not storage.is_stored:
                continue
            if is_recomputed:
                forward_uses = [time for time in storage.uses if time < backward_start]
                backward_uses = storage.uses[len(forward_uses) :]
                yield storage, storage.made, max(forward_uses, default=storage.made)
                if backward_uses:
                    yield storage, backward_uses[0], backward_uses[-1]
            elif storage.place.is_compiled:
                yield storage, storage.made, needed_until[storage]
            else:
                yield storage, storage.made, max(needed_until[storage], storage.freed)

    @property
    def _now(self) -> int:
        return len(self.parts) - 1

    def _record(self, operator: Any, place: Place, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        input_keys = [id(tensor.untyped_storage()) for tensor in inputs]
        read = [self._live[key] for key in input_keys if key in self._live]
        is_fused = place.is_compiled and _can_be_fused(operator)
        for storage in read:
            storage.last_used = self._now
            storage.uses.append(self._now)
            if not is_fused:
                storage.last_unfused_use = self._now
            storage.is_cheap &= storage.place == place
            storage.is_stored |= not is_fused or storage.place.part != place.part
        largest_input = max((tensor.numel() for tensor in inputs), default=0)
        # The compiler keeps the sum of two matmuls, such as a layer's and its adapter's, and not both terms.
        is_sum_of_matmuls = name_of(operator) == "add" and [storage.is_product for storage in read] == [True, True]
        for tensor in outputs:
            is_reduction = is_sum_of_matmuls or _REDUCTION_RATIO * tensor.numel() <= largest_input
            written = self._storage_of(tensor, place, not is_fused or is_reduction, inputs)
            if written is not None:
                # A matmul's result does not become cheap by being reshaped or changed in place.
                was_cheap = written.is_cheap or written.made == self._now
                written.is_cheap = was_cheap and is_fused and not is_reduction
                written.is_product |= is_matmul(operator)
                written.sources += [source for source in read if source is not written]

    def _storage_of(self, tensor: Tensor, place: Place, is_stored: bool, inputs: list[Tensor]) -> Storage | None:
        """Find or create the record of an output. Memory from before the pass, such as a gradient buffer, has none."""
        memory = tensor.untyped_storage()
        if id(memory) not in self._live and all(given.untyped_storage() is not memory for given in inputs):
            storage = Storage(memory.nbytes(), place, self._now, is_stored, last_used=self._now)
            self._storages.append(storage)
            self._live[id(memory)] = storage
            weakref.finalize(memory, self._free, id(memory))
        return self._live.get(id(memory))

    def _free(self, key: int) -> None:
        self._live.pop(key).freed = self._now

    def _current_place(self) -> Place:
        node = torch._C._current_autograd_node()
        if node is None:  # This is the forward pass.
            place = Place(self.place.part, self.place.is_compiled and not _is_kept_from_the_compiler())
            self._node_places.setdefault(torch.autograd._get_sequence_nr() - 1, place)
            return place
        self.place = self._node_places.get(node._sequence_nr(), self.place)  # type: ignore[attr-defined]
        return self.place


def _can_be_fused(operator: Any) -> bool:
    return not (is_matmul(operator) or is_collective(operator) or name_of(operator) in _UNFUSED)


def _is_kept_from_the_compiler() -> bool:
    """Tell whether the model's code that called this operator runs under `torch.compiler.disable`."""
    is_in_model = False
    frame = sys._getframe().f_back
    while frame:
        module = frame.f_globals["__name__"]
        if is_in_model and module == "torch._dynamo.eval_frame":
            return True
        if module in _COMPILED_APART:
            return False
        is_in_model |= not module.startswith(("torch.", "shardwright.plan."))
        frame = frame.f_back
    return False
