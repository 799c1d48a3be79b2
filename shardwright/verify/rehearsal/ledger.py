"""Recording what a step asks of the mock GPU, with a modelled time for each kernel and collective.

A kernel takes the longer of its FLOPs and its bytes at the rates of `plan/rates.py`, and a gap for each launch.
"""

import re
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch._inductor.config
import torch.distributed as dist
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime.jit import JITFunction

from shardwright.kernels import flex
from shardwright.plan.cluster import Cluster, Collective
from shardwright.plan.operators import arguments_of, is_collective, is_matmul, name_of, tensors_in
from shardwright.plan.rates import ATTENTION_BACKWARD, LAUNCH_GAP, LIBRARY_TRITON_PASSES, AttentionKernel, visible_share
from shardwright.verify.mock.driver import Driver, KernelMode, folding_constants_on_the_host
from shardwright.verify.mock.failures import place_in
from shardwright.verify.mock.tuning import without_triton_tuning
from shardwright.verify.rehearsal.timeline import (
    Cost,
    CostKind,
    HostWait,
    Launch,
    Record,
    StreamWait,
    TimelineEntry,
    Transfer,
)

# These functions of megatron-core's schedules run a micro-batch.
_PASSES = {"forward_step", "backward_step"}
# These functions of ours cannot avoid waiting for the GPU. Before Hopper, PyTorch's grouped matmul cannot either.
_MUST_WAIT = {"loads_on_host", "cuts_on_host", "sinkhorn"}
# These touch only some rows of their first argument.
_INDEXING = {"embedding", "index", "index_select", "gather", "index_add", "index_put", "scatter", "scatter_add"}
# These do not read their first argument.
_OVERWRITING = re.compile(r"(_foreach_)?(copy|zero|fill)|.*_like|new_.*")
# These are the collectives' names, by a pattern of the operator's name. The first that matches counts.
_COLLECTIVES = {
    "all_?gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_?reduce": "all-reduce",
    "all_?to_?all": "all-to-all",
    "send": "send",
    "recv": "receive",
    "": "broadcast",
}


class Wait(NamedTuple):
    """A line of the source at which the host waits for the GPU."""

    place: str
    is_avoidable: bool  # It stalls every micro-batch, and is not one of the waits that an MoE layer needs.


@contextmanager
def compiling_for_the_mock() -> Iterator[None]:
    """Set the compiler up for the mock. A step that is to be priced must be compiled in this context."""
    # The mock times every candidate alike. The second setting has each kernel state the bytes that it moves.
    settings = {"triton.autotune_pointwise": False, "benchmark_kernel": True}
    with torch._inductor.config.patch(settings), folding_constants_on_the_host(), without_triton_tuning():
        yield


def host_seconds(step: Callable[[], object]) -> float:
    """Time the host's part of a step, which is real apart from the driver's own work. The quicker of two counts."""
    times = []
    for _ in range(2):
        began = time.process_time()
        step()
        times.append(time.process_time() - began)
    return min(times)


class Ledger(KernelMode):
    """A dispatch mode that records and prices a step's work on the mock GPU.

    `entries` has that work in the order of its launches, and `waits` the places where the host waited.
    """

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self.entries: list[TimelineEntry] = []
        self.waits: set[Wait] = set()
        self._cluster = cluster
        self._rates = cluster.rates
        self._driver = Driver()
        self._operator_name = ""  # of the one that is running
        # This has the share of the scores that flex attention computes, by the address of its block mask.
        self._visible_shares: dict[int, float] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record all kernels, collectives and waits in this context."""
        driver = self._driver
        launches_before = driver.launches.value
        run_triton = CachingAutotuner.run
        run_library_triton = JITFunction.run
        block_mask = flex.block_mask

        def run_and_note(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            self._note_triton(kernel, args)
            return run_triton(kernel, *args, **kwargs)

        def run_library_and_note(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            size = sum(map(_size, tensors_in(args, kwargs)))
            self._note("other", kernel.fn.__name__, 1, size, busy=LIBRARY_TRITON_PASSES * self._rates.memory(size))
            return run_library_triton(kernel, *args, **kwargs)

        def mask_and_note(length: int, nearest: int, farthest: int, *rest: Any) -> Any:
            mask = block_mask(length, nearest, farthest, *rest)
            self._visible_shares[mask.kv_num_blocks.data_ptr()] = visible_share(length, farthest + 1, nearest == 0)
            return mask

        def note_wait(work: dist.Work, *_: Any, **__: Any) -> bool:
            self.entries.append(StreamWait(_stream(), work))
            return True  # A fake collective is complete at once.

        with (
            patch.object(CachingAutotuner, "run", run_and_note),
            patch.object(JITFunction, "run", run_library_and_note),
            patch.object(flex, "block_mask", mask_and_note),
            driver.reporting("wait", self._note_wait, 1),
            driver.reporting("record", lambda *handles: self.entries.append(Record(*handles)), 2),
            driver.reporting("stream_wait", lambda *handles: self.entries.append(StreamWait(*handles)), 2),
            torch.autograd.set_multithreading_enabled(False),
            ExitStack() as patches,
            self,
        ):
            for work_class in (dist.Work, *dist.Work.__subclasses__()):
                patches.enter_context(patch.object(work_class, "wait", note_wait))
            yield
        noted = round(sum(entry.cost.launches for entry in self.entries if isinstance(entry, Launch)))
        unnoted = driver.launches.value - launches_before - noted
        if unnoted > 0:
            self._note("other", "kernels outside PyTorch's operators, at the cost of a launch", unnoted)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._operator_name = name_of(operator)
        before = self._driver.launches.value
        result = operator(*args, **kwargs)
        launches = self._driver.launches.value - before
        if is_collective(operator):
            self._driver.launches.value = before  # A fake collective copies where NCCL would not.
            self._note_collective(operator, arguments_of(operator, args, kwargs), result)
        elif launches and "attention" in self._operator_name:
            self._note_attention(arguments_of(operator, args, kwargs), launches)
        elif launches:
            self._note_operator(operator, args, kwargs, result, launches)
        self._operator_name = ""
        return result

    def _note(
        self, kind: CostKind, name: str, launches: int, size: float = 0, flops: float = 0, busy: float = 0
    ) -> None:
        """Add a launch that moves `size` bytes, and whose `flops` take `busy` seconds."""
        seconds = max(busy, self._rates.memory(size)) + launches * LAUNCH_GAP
        self.entries.append(Launch(kind, name, _stream(), Cost(launches, size, flops, seconds)))

    def _note_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any, launches: int) -> None:
        name = name_of(operator)
        size = _bytes_moved(operator, args, kwargs, result)
        if not is_matmul(operator):
            self._note("other", name, launches, size)
            return
        a, b = args[1:3] if name in ("addmm", "baddbmm") else args[:2]
        flops = 2.0 * a.numel() * b.shape[-1]
        self._note("matmul", name, launches, size, flops, self._rates.matmul(flops, a.element_size()))

    def _note_attention(self, arguments: dict[str, Any], launches: int) -> None:
        query = arguments["query"]
        value = arguments["value"]
        pairs = query.shape[:3].numel() * value.shape[2] * (0.5 if arguments["is_causal"] else 1)
        kernel: Any = re.findall("cudnn|flash|efficient", self._operator_name)[0]
        flops = 2 * pairs * (query.shape[3] + value.shape[3])
        self._note_scores(kernel, "backward" in self._operator_name, flops, query.element_size(), launches)

    def _note_triton(self, kernel: Any, args: Any) -> None:
        """Add a kernel that the compiler has generated. Only flex attention's have a block mask."""
        if "arg_KV_NUM_BLKS" not in kernel.fn.arg_names:
            # Inductor counts a tensor again for each index at which the kernel reads it, which the cache makes free.
            size = min(kernel.inductor_meta.get("kernel_num_gb", 0) * 1e9, _bytes_of_arguments(kernel, args))
            self._note("other", kernel.inductor_meta["kernel_name"], 1, size)
            return
        arguments = dict(zip(kernel.fn.arg_names, args, strict=False))

        def constant(name: str) -> int:
            """Read a size from flex attention's source. Where it is dynamic, the source names an argument."""
            expression = re.findall(rf"\b{name}(?: : tl.constexpr)? = (\w+)", kernel.fn.src)[0]
            return int(arguments.get(expression, expression))

        # A mask that our `block_mask` has not built, as in another trainer, is taken to be causal.
        share = self._visible_shares.get(arguments["arg_KV_NUM_BLKS"].data_ptr(), 0.5)
        pairs = constant("ZQ") * constant("HQ") * constant("Q_LEN") * constant("KV_LEN") * share
        flops = 2 * pairs * (constant("QK_HEAD_DIM") + constant("V_HEAD_DIM"))
        self._note_scores("flex", "arg_DO" in arguments, flops, args[0].element_size(), 1)

    def _note_scores(self, kernel: AttentionKernel, is_backward: bool, flops: float, element: int, count: int) -> None:
        """Add `count` launches of an attention kernel whose forward pass has `flops`."""
        if is_backward:
            flops *= ATTENTION_BACKWARD
        name = f"{kernel} attention, {'backward' if is_backward else 'forward'}"
        self._note("attention", name, count, 0, flops, self._rates.attention(flops, element, kernel))

    def _note_collective(self, operator: Any, arguments: dict[str, Any], result: Any) -> None:
        tensors = tensors_in(arguments, result)
        if self._operator_name.startswith("wait_"):
            self.entries += [StreamWait(_stream(), _address(tensor)) for tensor in tensors]
            return
        if self._operator_name.startswith("_wrap_"):
            return
        name = next(name for pattern, name in _COLLECTIVES.items() if re.search(pattern, self._operator_name))
        if operator.namespace == "c10d":
            group = dist.ProcessGroup.unbox(arguments["process_group"])
            done: Hashable = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        else:  # It is a functional collective.
            group = _group_named(arguments["group_name"])
            done = _address(tensors_in(result)[0])
        sent, seconds = self._priced(name, max(map(_size, tensors)), dist.get_process_group_ranks(group))
        link = group.group_name, name == "receive"  # A link carries both directions at once.
        if name in ("send", "receive"):
            name = "send and receive"  # Under two names, either would seem to be hidden by the other.
        self.entries.append(Transfer(name, _stream(), link, done, Cost(launches=1, size=sent, seconds=seconds)))
        if arguments.get("async_op") is False:
            self.entries.append(StreamWait(_stream(), done))

    def _priced(self, name: str, size: int, ranks: list[int]) -> Collective:
        """Model a collective among `ranks`, whose largest tensor has `size` bytes."""
        cluster = self._cluster
        stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
        if name in ("send", "receive"):
            return cluster.send(size)._replace(size=size if name == "send" else 0)
        if name == "all-to-all":
            return cluster.all_to_all(size, len(ranks), stride)
        return cluster.gather(size, len(ranks), stride).times(2 if name == "all-reduce" else 1)

    def _note_wait(self, event: int | None) -> None:
        """Add a wait of the host, which the driver reports."""
        stack = traceback.extract_stack()
        functions = {frame.name for frame in stack}
        is_needed = bool(functions & _MUST_WAIT) or self._operator_name == "_grouped_mm"
        self.entries.append(HostWait(event))
        self.waits.add(Wait(place_in(stack), bool(functions & _PASSES) and not is_needed))


def _bytes_moved(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Return the bytes that an operator reads and writes."""
    name = name_of(operator)
    arguments = arguments_of(operator, args, kwargs)
    mutated = [
        arguments[argument.name]
        for argument in operator._schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]
    written = tensors_in(mutated or result)
    read = tensors_in([value for key, value in arguments.items() if key != "out"])
    if name in _INDEXING:
        # Of its first argument, it touches as many rows as it is given to write, or else as it returns.
        written = read[-1:] if mutated else written + written
        read = read[1:]
    elif _OVERWRITING.fullmatch(name):
        read = read[len(tensors_in(args[:1])) :]
    return sum(map(_size, read + written))


def _bytes_of_arguments(kernel: Any, args: Any) -> int:
    """Return the bytes that a generated kernel moves if it reads or writes each of its tensors once, and whole."""
    arguments = zip(kernel.fn.arg_names, args, strict=False)
    tensors = [(name, value) for name, value in arguments if isinstance(value, Tensor)]
    return sum(_size(tensor) * (2 if name.startswith("in_out_") else 1) for name, tensor in tensors)


def _stream() -> int | None:
    """Return the current stream as the driver names it. The default stream is None."""
    return torch._C._cuda_getCurrentRawStream(0) or None


def _group_named(name: Any) -> dist.ProcessGroup:
    """Return the group of a functional collective, which takes a name, or in newer releases of torch the group."""
    return name if isinstance(name, dist.ProcessGroup) else dist.distributed_c10d._resolve_process_group(name)


def _address(tensor: Tensor) -> Hashable:
    """Return the event for which a functional collective's `wait_tensor` waits."""
    return "result", tensor.untyped_storage().data_ptr()


def _size(tensor: Tensor) -> int:
    """Return a tensor's bytes on the GPU. A broadcast dimension is read once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * tensor.element_size() if tensor.is_cuda else 0
