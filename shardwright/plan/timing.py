"""A step's modelled time, from the config alone. It has the rates of a rehearsal, and serves to rank layouts."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.kernels.table import Target
from shardwright.models.flops import layer_flops, mtp_flops
from shardwright.models.kinds import mlp_flops
from shardwright.plan.cluster import Cluster, Collective
from shardwright.plan.memory import Rank
from shardwright.plan.rates import ATTENTION_BACKWARD, AttentionKernel, visible_share
from shardwright.plan.stages import Sizes
from shardwright.registry import ATTENTIONS
from shardwright.training.kernels_in_use import attention_kernel
from shardwright.training.trainer import dtype_of

_TRIPS = 2  # through memory in each pass, of as many bytes as a layer saves
_FP8_TRIPS = 3.5  # with the casts, and the search for each operand's largest value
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
    scheduled = scheduled_seconds(slowest, total, count, layout.virtual_pipeline)
    collectives = {kind: collective.times(count) for kind, collective in passes[busy.index(slowest)][1].items()}
    updates = [_replicas(sizes, rank, seconds, cluster) for rank, (seconds, _) in zip(ranks, passes, strict=True)]
    collectives["data"] = max(updates, key=lambda collective: collective.seconds)
    seconds = scheduled + collectives["data"].seconds + max(_update(sizes, rank, cluster) for rank in ranks)
    return Timing(seconds, max(scheduled - count * total / layout.pipeline, 0) / seconds, collectives)


def scheduled_seconds(slowest: float, total: float, micro_batches: int, virtual_pipeline: int) -> float:
    """Return the time of a pipeline's schedule, from a micro-batch's seconds on the slowest rank and on all ranks."""
    return micro_batches * slowest + (total - slowest) / virtual_pipeline


def _update(sizes: Sizes, rank: Rank, cluster: Cluster) -> float:
    """It reads and writes its state, and reads the gradients. The ranks of a stage share out its matmuls."""
    flops = rank.state.update_flops * sizes.layout.pipeline / sizes.layout.world_size
    return cluster.rates.memory(3 * rank.state.optimizer) + cluster.rates.matmul(flops, sizes.element)


def _layer_seconds(sizes: Sizes, number: int, cluster: Cluster) -> tuple[float, float]:
    """Return the seconds of a layer's matmuls, and of its attention, in a micro-batch's forward pass."""
    config, model, rates = sizes.config, sizes.model, cluster.rates
    mixer, tokens = ATTENTIONS.of(model), sizes.tokens / sizes.layout.tensor
    scores: float = mixer.flops(model, sizes.seq_length) - mixer.flops(model, 0)
    experts = mlp_flops(model, model.moe_top_k * model.expert_width) * (number in model.moe_layers)
    linears = layer_flops(config, number) - scores - experts
    matmuls = rates.matmul(linears, 1 if config.train.precision == "fp8" else sizes.element)
    matmuls += rates.matmul(experts, sizes.element)

    layer = model.for_layers("global" if model.is_global(number) else "local")
    at = Target(cluster.device.capability, dtype_of(config.train), exact=config.train.deterministic)
    kernel = attention_kernel(config, at, layer, model.attention_dropout > 0)
    if kernel is None:
        return tokens * matmuls, tokens * rates.matmul(scores, sizes.element)
    # PyTorch's SDPA chooses among three, of which only the last takes fp32 or a dense mask.
    of_sdpa: AttentionKernel = "efficient" if sizes.element == 4 else "cudnn" if at.is_gpu_from(9) else "flash"
    by_name: dict[str, AttentionKernel] = {"flex attention": "flex", "SDPA": of_sdpa}
    if kernel.name in by_name:  # the other computes every pair
        scores *= visible_share(sizes.seq_length, layer.sliding_window, model.decoder_attn_mask_type == "causal")
    return tokens * matmuls, tokens * rates.attention(scores, sizes.element, by_name.get(kernel.name, "efficient"))


def _micro_batch(
    sizes: Sizes, rank: Rank, layers: dict[int, int], cluster: Cluster
) -> tuple[float, dict[str, Collective]]:
    """The seconds of computing, and the collectives, of its forward and backward passes through a rank's stages."""
    model, layout, element = sizes.model, sizes.layout, sizes.element
    seconds = moved = sums = attentions = moe_layers = 0.0
    trips = _FP8_TRIPS if sizes.config.train.precision == "fp8" else _TRIPS
    is_selective = model.activations_checkpoint_granularity == "selective"
    numbers = [number for stage in rank.stages for number in stage.layers]
    again = [number for stage in rank.stages for group in sizes.recomputed(stage)[0] for number in group]
    for number in set(numbers):
        count, passes = numbers.count(number), 2 * numbers.count(number) + again.count(number)
        # A backward pass has twice the matmuls of a forward pass, and the same collectives.
        matmuls, attention = _layer_seconds(sizes, number, cluster)
        seconds += (passes + count) * matmuls + (passes + count * (ATTENTION_BACKWARD - 1 + is_selective)) * attention
        moved += passes * trips * layers[number]
        sums += passes * _tensor_sums(sizes, number)
        attentions += passes
        moe_layers += passes * (number in model.moe_layers)
    if rank.stages[-1].is_last:
        logits = (1 + model.mtp_num_layers) * sizes.table_tokens * sizes.table_rows
        flops = 6 * logits * sizes.table_columns + 3 * mtp_flops(sizes.config) * sizes.tokens / layout.tensor
        seconds += cluster.rates.matmul(flops, element)
        moved += logits * (16 if sizes.config.train.compile is False else 2 * element)  # uncompiled, they are in fp32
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
    return seconds + cluster.rates.memory(moved), collectives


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
