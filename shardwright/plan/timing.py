"""An estimate of a step's time from data sheets. It serves to rank layouts, and has not been held against a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.models.flops import layer_flops, mtp_flops
from shardwright.models.kinds import score_flops
from shardwright.plan.cluster import REACHED, Cluster, Collective
from shardwright.plan.memory import Rank
from shardwright.plan.stages import Sizes

_TRIPS = 2  # through memory in each pass, of as many bytes as a layer saves
_NEVER_HIDDEN = 0.25  # assumed: the share of full sharding's collectives that slows the passes however long they are


class Timing(NamedTuple):
    seconds: float
    bubble: float  # the share of the step that the mean rank waits for other stages
    collectives: dict[str, Collective]  # of the slowest rank in a step, by kind, with the seconds that nothing hides

    @property
    def communication(self) -> float:
        """Its share of the step."""
        return sum(collective.seconds for collective in self.collectives.values()) / self.seconds


def timing_of(sizes: Sizes, ranks: Sequence[Rank], layers: dict[int, int], cluster: Cluster) -> Timing:
    """`layers` has the bytes that each kind saves."""
    layout, count = sizes.layout, sizes.micro_batches
    passes = [_micro_batch(sizes, rank, layers, cluster) for rank in ranks]
    busy = [seconds + sum(collective.seconds for collective in collectives.values()) for seconds, collectives in passes]
    slowest, total = max(busy), sum(seconds * rank.alike for seconds, rank in zip(busy, ranks, strict=True))
    scheduled = count * slowest + (total - slowest) / layout.virtual_pipeline
    collectives = {kind: collective.times(count) for kind, collective in passes[busy.index(slowest)][1].items()}
    updates = [_replicas(sizes, rank, seconds, cluster) for rank, (seconds, _) in zip(ranks, passes, strict=True)]
    collectives["data"] = max(updates, key=lambda collective: collective.seconds)
    seconds = scheduled + collectives["data"].seconds + max(_update(sizes, rank, cluster) for rank in ranks)
    return Timing(seconds, max(scheduled - count * total / layout.pipeline, 0) / seconds, collectives)


def _update(sizes: Sizes, rank: Rank, cluster: Cluster) -> float:
    """It reads and writes its state, and reads the gradients. The ranks of a stage share out its matmuls."""
    flops = rank.state.update_flops * sizes.layout.pipeline / sizes.layout.world_size
    return _moving(3 * rank.state.optimizer, cluster) + _computing(flops, sizes, cluster)


def _computing(flops: float, sizes: Sizes, cluster: Cluster) -> float:
    return flops / ((cluster.device.fp32 if sizes.element == 4 else cluster.device.bf16) * 1e12 * cluster.efficiency)


def _moving(size: float, cluster: Cluster) -> float:
    return size / (cluster.device.bandwidth * 1e9 * REACHED)


def _micro_batch(
    sizes: Sizes, rank: Rank, layers: dict[int, int], cluster: Cluster
) -> tuple[float, dict[str, Collective]]:
    """The seconds of computing, and the collectives, of its forward and backward passes through a rank's stages."""
    model, layout, element = sizes.model, sizes.layout, sizes.element
    flops = moved = sums = attentions = moe_layers = 0.0
    numbers = [number for stage in rank.stages for number in stage.layers]
    again = [number for stage in rank.stages for group in sizes.recomputed(stage)[0] for number in group]
    for number in set(numbers):
        count, passes = numbers.count(number), 2 * numbers.count(number) + again.count(number)
        # A backward pass has twice the matmuls of a forward pass, and the same collectives.
        flops += (passes + count) * layer_flops(sizes.config, number)
        if model.activations_checkpoint_granularity == "selective":
            flops += count * score_flops(model, sizes.seq_length)
        moved += passes * _TRIPS * layers[number]
        sums += passes * _tensor_sums(sizes, number)
        attentions += passes
        moe_layers += passes * (number in model.moe_layers)
    flops *= sizes.tokens / layout.tensor
    if rank.stages[-1].is_last:
        logits = (1 + model.mtp_num_layers) * sizes.table_tokens * sizes.table_rows
        flops += 6 * logits * sizes.table_columns + 3 * mtp_flops(sizes.config) * sizes.tokens / layout.tensor
        moved += 16 * logits  # in fp32
    # Each micro-batch, however small, reads and writes the fp32 sum of every weight's gradient. Full sharding also
    # clears that, and adds up a rank's share.
    moved += (rank.state.dense + rank.state.experts) * (12 if layout.shard == "full" else 8)
    moved += 3 * rank.state.gradients * (layout.shard == "full")

    stream = sizes.tokens * model.hidden_size * element
    heads = sizes.tokens * (sizes.query_width + sizes.exchanged_key_width) / 2 * element  # the mean of four
    collectives = {
        "tensor": cluster.gather(stream, layout.tensor, 1).times(2 * sums),
        "context": cluster.all_to_all(heads, layout.context, layout.tensor).times(4 * attentions),
        "expert": cluster.all_to_all(stream * model.moe_top_k / layout.tensor, layout.expert, 1).times(2 * moe_layers),
        "pipeline": cluster.send(sizes.between_stages).times(
            sum(2 - stage.is_first - stage.is_last for stage in rank.stages)
        ),
    }
    moved += 4 * (collectives["context"].size + collectives["expert"].size)  # reordered before and after
    return _computing(flops, sizes, cluster) + _moving(moved, cluster), collectives


def _tensor_sums(sizes: Sizes, number: int) -> float:
    """The all-reduces of the residual stream in one pass through a layer."""
    model, sums = sizes.model, 2.0
    if number in model.moe_layers:  # whose tokens are gathered, unless they stay split
        sums = 1 + bool(model.moe_shared_experts) + (0 if sizes.layout.sequence else 0.5)
    if number in model.retrieval_layers:
        sums += 1 + sizes.retrieved / 2
        if number == model.retrieval_layers[0]:
            sums += sizes.retrieved * (2 * model.enc_num_layers + len(model.encoder_cross_layers))
    return sums


def _replicas(sizes: Sizes, rank: Rank, computing: float, cluster: Cluster) -> Collective:
    """Summing the gradients and gathering the weights, in a step whose micro-batches each compute for that long."""
    layout, summing, gathering, across = sizes.layout, Collective(), Collective(), Collective()
    for is_expert, elements, stride in (
        (False, rank.state.dense, layout.tensor),
        (True, rank.state.experts, layout.expert),
    ):
        shards = layout.shards(is_expert)
        summing = summing.plus(cluster.gather(4 * elements, shards, stride))
        gathering = gathering.plus(cluster.gather(sizes.element * elements, shards, stride))
        groups = layout.replicas(is_expert) // shards
        across = across.plus(cluster.gather(4 * elements / shards, groups, stride * shards).times(2))
    if layout.shard != "full":  # the sum lies behind the last backward pass, and the gathering is taken to be exposed
        return gathering.plus(summing._replace(seconds=max(summing.seconds - computing * 2 / 3, 0)))
    each = summing.plus(gathering.times(2))
    exposed = max(each.seconds - computing, _NEVER_HIDDEN * each.seconds)
    return each._replace(seconds=exposed).times(sizes.micro_batches).plus(across)
