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

from shardwright.kernels import flex
from shardwright.plan.cluster import Cluster, Collective
from shardwright.plan.operators import arguments_of, is_collective, is_matmul, name_of, tensors_in
from shardwright.plan.rates import ATTENTION_BACKWARD, LAUNCH_GAP, AttentionKernel, visible_share
from shardwright.verify.mock.driver import Driver, KernelMode, folding_constants_on_the_host, place_in
from shardwright.verify.rehearsal.timeline import Cost, Entry, HostWait, Kind, Launch, Record, StreamWait, Transfer

# The functions of megatron-core's schedules that run a micro-batch,
_PASSES = {"forward_step", "backward_step"}
# and ours that cannot help waiting inside those. PyTorch's grouped matmul does before Hopper.
_MUST_WAIT = {"sizes_on_host", "cuts_on_host", "sinkhorn"}
# These touch only some rows of their first argument.
_INDEXING = {"embedding", "index", "index_select", "gather", "index_add", "index_put", "scatter", "scatter_add"}
# These do not read their first argument.
_OVERWRITING = re.compile(r"(_foreach_)?(copy|zero|fill)|.*_like|new_.*")
# By a pattern of the operator's name. The first that matches counts.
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
    place: str
    is_avoidable: bool  # it stalls every micro-batch, and no dispatch needs it


@contextmanager
def compiling_for_the_mock() -> Iterator[None]:
    """A step that is to be priced must be compiled in this context."""
    # The mock times every candidate alike. The second setting has each kernel state the bytes that it moves.
    settings = {"triton.autotune_pointwise": False, "benchmark_kernel": True}
    with torch._inductor.config.patch(settings), folding_constants_on_the_host():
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
    """`entries` has a step's work in the order of its launches, and `waits` the places where the host waited."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.waits: set[Wait] = set()
        self._cluster, self._rates, self._driver = cluster, cluster.rates, Driver()
        self._running = ""  # the name of the operator
        self._shares: dict[int, float] = {}  # of the scores that flex attention computes, by its block mask's address

    @contextmanager
    def recording(self) -> Iterator[None]:
        driver, launches = self._driver, self._driver.launches.value
        run_triton, block_mask = CachingAutotuner.run, flex.block_mask

        def run_and_note(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            self._note_triton(kernel, args)
            return run_triton(kernel, *args, **kwargs)

        def mask_and_note(length: int, nearest: int, farthest: int, *rest: Any) -> Any:
            mask = block_mask(length, nearest, farthest, *rest)
            self._shares[mask.kv_num_blocks.data_ptr()] = visible_share(length, farthest + 1, nearest == 0)
            return mask

        def note_wait(work: dist.Work, *_: Any, **__: Any) -> bool:
            self.entries.append(StreamWait(_stream(), work))
            return True  # a fake collective is complete at once

        with (
            patch.object(CachingAutotuner, "run", run_and_note),
            patch.object(flex, "block_mask", mask_and_note),
            driver.reporting("wait", self._note_wait, 1),
            driver.reporting("record", lambda *handles: self.entries.append(Record(*handles)), 2),
            driver.reporting("stream_wait", lambda *handles: self.entries.append(StreamWait(*handles)), 2),
            torch.autograd.set_multithreading_enabled(False),
            ExitStack() as patches,
            self,
        ):
            for kind in (dist.Work, *dist.Work.__subclasses__()):
                patches.enter_context(patch.object(kind, "wait", note_wait))
            yield
        noted = round(sum(entry.cost.launches for entry in self.entries if isinstance(entry, Launch)))
        if (others := driver.launches.value - launches - noted) > 0:
            self._note("other", "kernels outside PyTorch's operators, at the cost of a launch", others)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before, self._running = self._driver.launches.value, name_of(operator)
        result = operator(*args, **kwargs)
        launches = self._driver.launches.value - before
        if is_collective(operator):
            self._driver.launches.value = before  # a fake collective copies where NCCL would not
            self._note_collective(operator, arguments_of(operator, args, kwargs), result)
        elif launches and "attention" in self._running:
            self._note_attention(arguments_of(operator, args, kwargs), launches)
        elif launches:
            self._note_operator(operator, args, kwargs, result, launches)
        self._running = ""
        return result

    def _note(self, kind: Kind, name: str, launches: int, size: float = 0, flops: float = 0, busy: float = 0) -> None:
        """`busy` is the seconds that the `flops` take."""
        seconds = max(busy, self._rates.memory(size)) + launches * LAUNCH_GAP
        self.entries.append(Launch(kind, name, _stream(), Cost(launches, size, flops, seconds)))

    def _note_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any, launches: int) -> None:
        name, arguments = name_of(operator), arguments_of(operator, args, kwargs)
        changed = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
        written = tensors_in([arguments[key] for key in changed] or result)
        read = tensors_in([value for key, value in arguments.items() if key != "out"])
        if name in _INDEXING:  # it moves as many rows as it is given, or as it returns
            read, written = read[1:], read[-1:] if changed else written * 2
        elif _OVERWRITING.fullmatch(name):
            read = read[len(tensors_in(args[:1])) :]
        size = sum(map(_size, read + written))
        if not is_matmul(operator):
            return self._note("other", name, launches, size)
        a, b = args[1:3] if name in ("addmm", "baddbmm") else args[:2]
        flops = 2.0 * a.numel() * b.shape[-1]
        self._note("matmul", name, launches, size, flops, self._rates.matmul(flops, a.element_size()))

    def _note_attention(self, arguments: dict[str, Any], launches: int) -> None:
        query, value = arguments["query"], arguments["value"]
        pairs = query.shape[:3].numel() * value.shape[2] * (0.5 if arguments["is_causal"] else 1)
        kernel: Any = re.findall("cudnn|flash|efficient", self._running)[0]
        sizes = query.shape[3] + value.shape[3]
        self._note_scores(kernel, "backward" in self._running, 2 * pairs * sizes, query.element_size(), launches)

    def _note_triton(self, kernel: Any, args: Any) -> None:
        if "arg_KV_NUM_BLKS" not in kernel.fn.arg_names:
            size = kernel.inductor_meta.get("kernel_num_gb", 0) * 1e9
            return self._note("other", kernel.inductor_meta["kernel_name"], 1, size)
        arguments = dict(zip(kernel.fn.arg_names, args, strict=False))

        def constant(name: str) -> int:
            """Read a size from flex attention's source. Where it is dynamic, the source names an argument."""
            expression = re.findall(rf"\b{name}(?: : tl.constexpr)? = (\w+)", kernel.fn.src)[0]
            return int(arguments.get(expression, expression))

        share = self._shares.get(arguments["arg_KV_NUM_BLKS"].data_ptr(), 0.5)  # another's mask is taken as causal
        pairs = constant("ZQ") * constant("HQ") * constant("Q_LEN") * constant("KV_LEN") * share
        flops = 2 * pairs * (constant("QK_HEAD_DIM") + constant("V_HEAD_DIM"))
        self._note_scores("flex", "arg_DO" in arguments, flops, args[0].element_size(), 1)

    def _note_scores(self, kernel: AttentionKernel, is_backward: bool, flops: float, element: int, count: int) -> None:
        """`flops` are those of the forward pass."""
        flops *= ATTENTION_BACKWARD if is_backward else 1
        name = f"{kernel} attention, {'backward' if is_backward else 'forward'}"
        self._note("attention", name, count, 0, flops, self._rates.attention(flops, element, kernel))

    def _note_collective(self, operator: Any, arguments: dict[str, Any], result: Any) -> None:
        tensors = tensors_in(arguments, result)
        if self._running.startswith("wait_"):
            self.entries += [StreamWait(_stream(), _address(tensor)) for tensor in tensors]
        elif not self._running.startswith("_wrap_"):
            name = next(name for pattern, name in _COLLECTIVES.items() if re.search(pattern, self._running))
            if operator.namespace == "c10d":
                group = dist.ProcessGroup.unbox(arguments["process_group"])
                done: Hashable = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            else:
                group, done = _group_named(arguments["group_name"]), _address(tensors_in(result)[0])
            sent, seconds = self._priced(name, max(map(_size, tensors)), dist.get_process_group_ranks(group))
            link = group.group_name, name == "receive"
            name = "send and receive" if name in ("send", "receive") else name  # each would hide the other
            self.entries.append(Transfer(name, _stream(), link, done, Cost(1, sent, 0, seconds)))
            if arguments.get("async_op") is False:
                self.entries.append(StreamWait(_stream(), done))

    def _priced(self, name: str, size: int, ranks: list[int]) -> Collective:
        """`size` is that of the collective's largest tensor."""
        cluster, stride = self._cluster, ranks[1] - ranks[0] if len(ranks) > 1 else 1
        if name in ("send", "receive"):
            return cluster.send(size)._replace(size=size * (name == "send"))
        if name == "all-to-all":
            return cluster.all_to_all(size, len(ranks), stride)
        return cluster.gather(size, len(ranks), stride).times(2 if name == "all-reduce" else 1)

    def _note_wait(self, event: int | None) -> None:
        stack = traceback.extract_stack()
        functions = {frame.name for frame in stack}
        is_needed = bool(functions & _MUST_WAIT) or self._running == "_grouped_mm"
        self.entries.append(HostWait(event))
        self.waits.add(Wait(place_in(stack), bool(functions & _PASSES) and not is_needed))


def _stream() -> int | None:
    """Return the current stream as the driver names it. The default stream is None."""
    return torch._C._cuda_getCurrentRawStream(0) or None


def _group_named(name: Any) -> dist.ProcessGroup:
    """A functional collective takes a group's name, or in newer releases of torch the group."""
    return name if isinstance(name, dist.ProcessGroup) else dist.distributed_c10d._resolve_process_group(name)


def _address(tensor: Tensor) -> Hashable:
    return "result", tensor.untyped_storage().data_ptr()


def _size(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * tensor.element_size() if tensor.is_cuda else 0
