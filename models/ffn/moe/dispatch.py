"""Taking tokens to their experts and combining the results, on one rank or under expert parallelism.

megatron-core's dispatcher selects rows by boolean masks, and the host would wait for the device at each of those.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.models.compiling import compiled_if
from shardwright.models.ffn.moe.exchange import Dispatch, Return, Route
from shardwright.models.ffn.moe.experts import NOT_CHOSEN, Experts, ExpertWeights
from shardwright.models.ffn.moe.loads import CHUNKS, Loads, even_loads
from shardwright.models.ffn.moe.permutation import Permutation, permutation_of
from shardwright.parallel.collectives import all_to_all
from shardwright.parallel.gradients import add_to_buffer, buffered, buffered_views
from shardwright.parallel.host_copies import copy_to_host


class LocalDispatcher:
    """Runs the experts where a rank has all of them. Its shapes are fixed, so it stays in the block's graph."""

    def __init__(self, experts: Experts) -> None:
        self.experts = experts

    def start(self, x: Tensor, gates: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        """Compute the weighted sum of each token's experts. The arguments are those of `Experts`."""
        experts = self.experts
        weights = ExpertWeights(buffered(experts.fc1.weight), buffered(experts.fc2.weight))
        row_numbers = torch.arange(len(x) * experts.top_k, device=x.device)
        return experts(x, gates, row_numbers, weights, dropout_seeds)

    def finish(self, started: Tensor) -> Tensor:
        return started


class ExpertLoad(NamedTuple):
    """The rows that a rank's experts have got in a pass, and those that even loads would have given them."""

    rows: int
    even_rows: int


class _Packed(NamedTuple):
    """A row for each pair of a token and a rank with any of its experts, sorted by chunk and then by rank."""

    permutation: Permutation
    x: Tensor
    gates: Tensor
    """The gates of the experts on the row's rank."""
    dropout_seeds: Tensor | None


class _Started(NamedTuple):
    permutation: Permutation
    outputs: Return


class AllToAllDispatcher:
    """Runs experts that the ranks of `group` hold in their order.

    A token goes once to each rank that has any of its experts, and comes back as their weighted sum. The all-to-alls
    lie outside the block's graph, since their sizes depend on the choices. The experts have a graph of their own, which
    takes any load.
    """

    def __init__(self, experts: Experts, model: ModelConfig, group: dist.ProcessGroup, is_compiled: bool) -> None:
        self.experts = experts
        self.model = model
        self.group = group
        self.ranks = group.size()
        self.latest_load = ExpertLoad(rows=0, even_rows=0)
        self._compiled_pack = compiled_if(is_compiled, self._pack)
        # After a break in the graph, the compiler would no longer know that the number of rows varies.
        self._compiled_experts = compiled_if(is_compiled and model.bias_activation_fusion, experts.forward)
        self._compiled_add_to_buffer = compiled_if(is_compiled, add_to_buffer)

    def start(self, x: Tensor, gates: Tensor, dropout_seeds: Tensor | None) -> _Started:
        """Run the experts of all ranks on `[tokens, hidden]`, and start to fetch their outputs.

        `gates` is `[tokens, experts]`. Whatever is computed before `finish` overlaps the last all-to-all.
        """
        choices = self._choices_by_destination(gates)
        leaving = torch.stack([(choices > 0).sum(0), choices.sum(0)], -1).transpose(0, 1)
        counts = torch.stack([leaving, all_to_all(leaving, self.group)])
        return self._exchange_and_compute(x, gates, dropout_seeds, choices, counts)

    def finish(self, started: _Started) -> Tensor:
        """Return the weighted sum of each token's experts."""
        rows = _arrived(started.outputs)
        return started.permutation.combine(rows)

    def _choices_by_destination(self, gates: Tensor) -> Tensor:
        """Count each token's experts on each rank, as `[tokens, chunks, ranks]`. A token is in one of the chunks."""
        by_rank = (gates != NOT_CHOSEN).unflatten(1, (self.ranks, -1)).sum(2)
        chunk_of_token = torch.arange(len(gates), device=gates.device) % CHUNKS
        is_in_chunk = chunk_of_token[:, None] == torch.arange(CHUNKS, device=gates.device)
        return by_rank[:, None] * is_in_chunk[..., None]

    @torch.compiler.disable
    def _exchange_and_compute(
        self, x: Tensor, gates: Tensor, dropout_seeds: Tensor | None, choices: Tensor, counts: Tensor
    ) -> _Started:
        # The GPU packs the rows while the host waits for their counts.
        wait_for_counts = copy_to_host(counts)
        packed = self._compiled_pack(x, gates, dropout_seeds, choices)
        loads = self.loads_on_host(wait_for_counts, len(x))
        even = even_loads(self.model, self.ranks, len(x))
        self.latest_load = ExpertLoad(sum(loads.expert_rows), sum(even.expert_rows))

        route = Route(self.group, loads.sent, loads.received, len(packed.x))
        seeds = None if packed.dropout_seeds is None else Dispatch(route, packed.dropout_seeds)
        inputs = Dispatch(route, packed.x, packed.gates)
        # These views come after the dispatch, so that adding up their gradients overlaps its backward pass.
        fc1_views = buffered_views(self.experts.fc1.weight, CHUNKS, self._compiled_add_to_buffer)
        fc2_views = buffered_views(self.experts.fc2.weight, CHUNKS, self._compiled_add_to_buffer)
        outputs = Return(route)
        for chunk in range(CHUNKS):
            chunk_seeds = None if seeds is None else seeds.arrived(chunk)[0]
            row_numbers = torch.arange(loads.expert_rows[chunk], device=x.device)
            chunk_x, chunk_gates = inputs.arrived(chunk)
            experts = self._experts_for(
                [chunk_x, chunk_gates, chunk_seeds], row_numbers, sum(even.received[0]), even.expert_rows[0]
            )
            weights = ExpertWeights(fc1_views[chunk], fc2_views[chunk])
            outputs.send(chunk, experts(chunk_x, chunk_gates, row_numbers, weights, chunk_seeds))
        return _Started(packed.permutation, outputs)

    def _pack(self, x: Tensor, gates: Tensor, dropout_seeds: Tensor | None, choices: Tensor) -> _Packed:
        most_copies = min(self.experts.top_k, self.ranks)
        row_numbers = torch.arange(len(x) * most_copies, device=x.device)
        rows = permutation_of(choices.flatten(1) > 0, most_copies, row_numbers)
        gates_by_destination = gates.unflatten(1, (self.ranks, -1)).repeat(1, CHUNKS, 1)
        seeds = None if dropout_seeds is None else dropout_seeds[rows.token_of_row]
        return _Packed(rows, rows.permute(x), rows.permute_pairs(gates_by_destination), seeds)

    def loads_on_host(self, wait_for_counts: Callable[[], Tensor], tokens: int) -> Loads:
        """Read the counts of a pass over this many tokens. This is a dispatch's one host sync."""
        # The shape is `[leaving or arriving, chunks, ranks, tokens or choices]`.
        leaving, arriving = wait_for_counts().transpose(1, 2)
        return Loads(leaving[..., 0].tolist(), arriving[..., 0].tolist(), arriving[..., 1].sum(1).tolist())

    def _experts_for(
        self, by_token: list[Tensor | None], row_numbers: Tensor, usual_tokens: int, usual_rows: int
    ) -> Callable[..., Tensor]:
        """Return the function that runs the experts on these inputs, and tell the compiler that their lengths vary.

        Its kernels are chosen for the usual lengths. If they were chosen for the first that it sees, a resumed run
        could get other kernels, which round differently.
        """
        tensors = [tensor for tensor in by_token if tensor is not None]
        if len(tensors[0]) < 2:  # The compiler would make further graphs for the lengths 0 and 1.
            return self.experts.forward
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, 0, hint_override=max(usual_tokens, 2))
        torch._dynamo.mark_dynamic(row_numbers, 0, hint_override=max(usual_rows, 2))
        return self._compiled_experts


@torch.compiler.disable
def _arrived(outputs: Return) -> Tensor:
    return outputs.arrived()
