"""A step's modelled time, from the config alone. It uses the rates of a rehearsal, and serves to rank layouts."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.kernels.table import Target
from shardwright.models.ffn.kinds import mlp_flops
from shardwright.models.ffn.moe.loads import CHUNKS, ranks_per_token
from shardwright.models.flops import backward_matmuls, layer_flops, mtp_flops
from shardwright.models.kinds import AttentionKind
from shardwright.models.spec import LayerSpec
from shardwright.plan.cluster import Cluster, Collective
from shardwright.plan.memory import PipelineRank
from shardwright.plan.rates import ATTENTION_BACKWARD, AttentionKernel, visible_share
from shardwright.plan.stages import Sizes
from shardwright.training.building import dtype_of
from shardwright.training.kernels_in_use import attention_kernel

# Each pass moves this many times the bytes that a layer saves. fp8 adds casts, and the search for each largest value.
_MEMORY_TRIPS = 2
_FP8_MEMORY_TRIPS = 3.5
# Pointwise recomputation saves about two thirds of the bytes, and writes the rest again.
_POINTWISE_TRIPS = 1.7
# It is assumed that this share of FSDP's collectives slows the passes down, however long those are.
_NEVER_HIDDEN = 0.25


class Timing(NamedTuple):
    seconds: float
    bubble: float
    """The share of the step that the mean rank waits for other stages."""
    collectives: dict[str, Collective]
    """The slowest rank's collectives in a step, by kind of parallelism. Their seconds are those that nothing hides."""

    @property
    def communication(self) -> float:
        """The share of the step that is spent in exposed collectives."""
        return sum(collective.seconds for collective in self.collectives.values()) / self.seconds


class _MicroBatchCost(NamedTuple):
    """What the forward and backward passes of one micro-batch through a rank's stages cost."""

    compute_seconds: float
    collectives: dict[str, Collective]

    @property
    def seconds(self) -> float:
        return self.compute_seconds + sum(collective.seconds for collective in self.collectives.values())


def timing_of(sizes: Sizes, ranks: Sequence[PipelineRank], saved_bytes: dict[int, int], cluster: Cluster) -> Timing:
    """Model a step. `saved_bytes` has what each kind of layer saves for its backward pass."""
    layout = sizes.layout
    costs = [_micro_batch_cost(sizes, rank, saved_bytes, cluster) for rank in ranks]
    slowest = max(costs, key=lambda cost: cost.seconds)
    total = sum(cost.seconds * rank.alike for cost, rank in zip(costs, ranks, strict=True))
    scheduled = scheduled_seconds(slowest.seconds, total, sizes.micro_batches, layout.virtual_pipeline)

    collectives = {kind: collective.times(sizes.micro_batches) for kind, collective in slowest.collectives.items()}
    by_rank = [
        _data_parallel_collectives(sizes, rank, cost.compute_seconds, cluster)
        for rank, cost in zip(ranks, costs, strict=True)
    ]
    collectives["data"] = max(by_rank, key=lambda collective: collective.seconds)
    seconds = scheduled + collectives["data"].seconds + max(_update_seconds(sizes, rank, cluster) for rank in ranks)
    waiting = max(scheduled - sizes.micro_batches * total / layout.pipeline, 0)
    return Timing(seconds, waiting / seconds, collectives)


def scheduled_seconds(slowest: float, total: float, micro_batches: int, virtual_pipeline: int) -> float:
    """Return the time of a pipeline's schedule, from a micro-batch's seconds on the slowest rank and on all ranks."""
    return micro_batches * slowest + (total - slowest) / virtual_pipeline


def _update_seconds(sizes: Sizes, rank: PipelineRank, cluster: Cluster) -> float:
    """Model the optimizer, which reads the gradients, and reads and writes its state. Ranks share out its matmuls."""
    flops = rank.state.update_flops * sizes.layout.pipeline / sizes.layout.world_size
    return cluster.rates.memory(3 * rank.state.optimizer) + cluster.rates.matmul(flops, sizes.element)


def _forward_seconds(sizes: Sizes, layer: LayerSpec, cluster: Cluster) -> tuple[float, float]:
    """Return the seconds of a layer's matmuls, and those of its attention, in a micro-batch's forward pass."""
    model = layer.model
    attention_flops = layer.mixer.flops(model, sizes.seq_length) - layer.mixer.flops(model, 0)
    expert_flops = mlp_flops(model, model.moe_top_k * model.expert_width) if layer.feed_forward.is_moe else 0
    linear_flops = layer_flops(sizes.spec, layer, sizes.config) - attention_flops - expert_flops
    linear_bytes = 1 if sizes.config.train.precision == "fp8" else sizes.element
    # On Hopper, two of the experts' three matmuls run in fp8.
    expert_bytes = [linear_bytes if cluster.device.capability == (9, 0) else sizes.element] * 2 + [sizes.element]
    matmuls = cluster.rates.matmul(linear_flops, linear_bytes)
    matmuls += sum(cluster.rates.matmul(expert_flops / 3, element) for element in expert_bytes)
    tokens = sizes.tokens / sizes.layout.tensor
    return tokens * matmuls, tokens * _attention_seconds(sizes, layer, attention_flops, cluster)


def _attention_seconds(sizes: Sizes, layer: LayerSpec, flops: float, cluster: Cluster) -> float:
    """Return the seconds of attention that has these `flops` over all pairs of tokens."""
    train = sizes.config.train
    at = Target(cluster.device.capability, dtype_of(train), exact=train.deterministic)
    kernel = attention_kernel(sizes.config, at, layer) if isinstance(layer.mixer, AttentionKind) else None
    if kernel is None:
        return cluster.rates.matmul(flops, sizes.element)
    # PyTorch's SDPA chooses among three kernels, of which only the memory-efficient one takes fp32 or a dense mask.
    sdpa: AttentionKernel = "cudnn" if at.is_gpu_from(9) else "flash"
    if sizes.element == 4:
        sdpa = "efficient"
    skipping_hidden_pairs: dict[str, AttentionKernel] = {"flex attention": "flex", "SDPA": sdpa}
    if kernel.name not in skipping_hidden_pairs:
        return cluster.rates.attention(flops, sizes.element, "efficient")
    is_causal = layer.model.decoder_attn_mask_type == "causal"
    flops *= visible_share(sizes.seq_length, layer.model.sliding_window, is_causal)
    return cluster.rates.attention(flops, sizes.element, skipping_hidden_pairs[kernel.name])


def _micro_batch_cost(
    sizes: Sizes, rank: PipelineRank, saved_bytes: dict[int, int], cluster: Cluster
) -> _MicroBatchCost:
    model = sizes.model
    layout = sizes.layout
    trips = _FP8_MEMORY_TRIPS if sizes.config.train.precision == "fp8" else _MEMORY_TRIPS
    is_selective = model.activations_checkpoint_granularity == "selective"
    if model.activations_checkpoint_granularity == "pointwise":
        trips *= _POINTWISE_TRIPS
    layers = Counter(kind for stage in rank.stages for kind in stage.layers)
    recomputed = Counter(kind for stage in rank.stages for group in sizes.recomputed(stage)[0] for kind in group)

    seconds = moved_bytes = all_reduces = moe_passes = 0.0
    context = Collective()
    for kind, count in layers.items():
        layer = sizes.spec.layers[kind]
        forwards = count + recomputed[kind]
        passes = forwards + count
        # A backward pass has the same collectives as a forward pass.
        matmuls, attention = _forward_seconds(sizes, layer, cluster)
        seconds += (forwards + backward_matmuls(sizes.spec) * count) * matmuls
        seconds += (forwards + count * (ATTENTION_BACKWARD + is_selective)) * attention
        moved_bytes += passes * trips * saved_bytes[kind]
        all_reduces += passes * _tensor_all_reduces(sizes, layer)
        exchange = cluster.all_to_all(sizes.context_exchange(kind), layout.context, layout.tensor)
        context = context.plus(exchange.times(4 * passes))
        if layer.feed_forward.is_moe:
            moe_passes += passes

    if rank.stages[-1].is_last:
        logits = (1 + model.mtp_num_layers) * sizes.table_tokens * sizes.table_rows
        mtp = 3 * mtp_flops(sizes.spec, sizes.config) * sizes.tokens / layout.tensor
        output = 2 * (1 + backward_matmuls(sizes.spec)) * logits * sizes.table_columns
        seconds += cluster.rates.matmul(output + mtp, sizes.element)
        # Uncompiled, the loss makes several passes over fp32 logits.
        moved_bytes += logits * (16 if sizes.config.train.compile is False else 2 * sizes.element)
    # Each micro-batch, however small, reads and writes the fp32 gradient buffer of every weight.
    trained = rank.state.dense + rank.state.experts
    moved_bytes += 8 * trained
    if layout.shard == "full":  # FSDP also clears that buffer, and adds up the rank's share of it.
        moved_bytes += 4 * trained + 3 * rank.state.gradients

    stream = sizes.tokens * model.hidden_size * sizes.element
    dispatched = stream * ranks_per_token(model, layout.expert) / layout.tensor
    expert = cluster.all_to_all(dispatched, layout.expert, 1).times(2 * moe_passes)
    sends = sum(2 - stage.is_first - stage.is_last for stage in rank.stages)
    collectives = {
        "tensor": cluster.gather(stream, layout.tensor, 1).times(2 * all_reduces),
        "context": context,
        "expert": expert._replace(seconds=expert.seconds / CHUNKS),  # The other chunks overlap the experts' matmuls.
        "pipeline": cluster.send(sizes.between_stages).times(sends),
    }
    # The rows of an all-to-all are reordered before and after it.
    moved_bytes += 4 * (collectives["context"].size + collectives["expert"].size)
    return _MicroBatchCost(seconds + cluster.rates.memory(moved_bytes), collectives)


def _tensor_all_reduces(sizes: Sizes, layer: LayerSpec) -> float:
    """Return how many times one pass through a layer all-reduces the residual stream's bytes over tensor ranks."""
    count = 2.0
    if layer.feed_forward.is_moe:
        # The routed tokens are all-gathered, which is half an all-reduce, unless they stay split.
        count = 1 + bool(layer.model.moe_shared_experts) + (0 if sizes.layout.sequence else 0.5)
    if layer.cross_attention == "neighbors":
        count += 1 + sizes.retrieved / 2
        if layer.number == sizes.spec.retrieval_layers[0]:
            sublayers = sum(3 if encoder_layer.cross_attention else 2 for encoder_layer in sizes.spec.encoder_layers)
            count += sizes.retrieved * sublayers
    return count


def _data_parallel_collectives(
    sizes: Sizes, rank: PipelineRank, compute_seconds: float, cluster: Cluster
) -> Collective:
    """Model a step's gradient reduction and weight all-gather, where each micro-batch computes for that long."""
    layout = sizes.layout
    reduce_scatter = all_gather = across_groups = Collective()
    for is_expert, elements, stride in (
        (False, rank.state.dense, layout.tensor),
        (True, rank.state.experts, layout.expert),
    ):
        shards = layout.shards(is_expert)
        reduce_scatter = reduce_scatter.plus(cluster.gather(4 * elements, shards, stride))
        all_gather = all_gather.plus(cluster.gather(sizes.element * elements, shards, stride))
        groups = layout.replicas(is_expert) // shards
        across_groups = across_groups.plus(cluster.gather(4 * elements / shards, groups, stride * shards).times(2))
    if layout.shard != "full":
        # The last backward pass hides the reduction, and the all-gather is taken to be exposed.
        exposed = max(reduce_scatter.seconds - compute_seconds * 2 / 3, 0)
        return all_gather.plus(reduce_scatter._replace(seconds=exposed))
    per_micro_batch = reduce_scatter.plus(all_gather.times(2))
    exposed = max(per_micro_batch.seconds - compute_seconds, _NEVER_HIDDEN * per_micro_batch.seconds)
    return per_micro_batch._replace(seconds=exposed).times(sizes.micro_batches).plus(across_groups)
