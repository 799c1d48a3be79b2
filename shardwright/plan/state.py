"""The bytes of a rank's weights, gradients and optimizer state: exact, with the buckets' padding."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from shardwright.conf.schema import Config, round_up
from shardwright.models.language_model import without_memory
from shardwright.optim.groups import frozen_names
from shardwright.parallel.fsdp import bucket_layout
from shardwright.parallel.placement import declaration_of, placed_tensors
from shardwright.plan.stages import Sizes, kinds_of
from shardwright.plan.trace import Parameter, Traces
from shardwright.registry import OPTIMIZERS


class StateBytes(NamedTuple):
    weights: int
    gradients: int
    optimizer: int  # master weights and the rule's state
    dense: int  # the elements that are trained, outside experts
    experts: int
    gathered: int  # the most that full sharding holds whole at once
    updating: int  # what the rule needs for an update
    update_flops: int  # of all the ranks of its stages


class _Held(NamedTuple):
    parameter: Parameter
    segments: tuple[int, ...]  # that read it
    is_frozen: bool
    is_shared: bool  # among stages, which gives it a bucket of its own


class _Bucket(NamedTuple):
    held: list[_Held]
    offsets: list[int]
    share: int  # of a rank, in elements
    shards: int


def state_of(sizes: Sizes, traces: Traces, rank: int, replica: int = 0, expert_replica: int = 0) -> StateBytes:
    """Of a pipeline rank. Its replicas differ, by their number, in what their share holds."""
    layout, rule, element = sizes.layout, OPTIMIZERS.of(sizes.config.optim), sizes.element
    is_full, weights, gradients, optimizer, gathered = layout.shard == "full", 0, 0, 0, 0
    trained, declared, masters = [0, 0], [], 0
    for layers in sizes.layers[rank]:
        held = list(_parameters(sizes, traces, layers))
        buckets = list(_fully_sharded(sizes, held) if is_full else _in_buffers(sizes, held, 0 in layers))
        for members, offsets, share, shards in buckets:
            if members[0].is_frozen:
                weights += share * element
                continue
            is_expert = members[0].parameter.is_expert
            trained[is_expert] += share * shards
            weights += share * 4 if is_full else share * shards * element
            gradients += (share if is_full else share * shards) * _gradient_bytes(sizes)
            first = (expert_replica if is_expert else replica) % shards * share
            for (parameter, *_), at in zip(members, offsets, strict=True):
                owned = max(min(first + share, at + parameter.size) - max(first, at), 0)
                # With full sharding, and in fp32, the master weights are the weights themselves.
                optimizer += 4 * owned * (len(rule.state(parameter.declared)) + (element < 4 and not is_full))
                declared.append(parameter.declared)
                masters += 4 * owned
        gathered = max(gathered, _most_gathered(sizes, buckets) if is_full else 0)
    # The health metrics keep a copy of the master weights during an update.
    update = (
        rule.working_bytes(declared, element) + masters * (sizes.config.train.health_every > 0),
        sum(map(rule.flops, declared)),
    )
    return StateBytes(weights, gradients, optimizer, trained[0], trained[1], gathered, *update)


def _gradient_bytes(sizes: Sizes) -> int:
    return 8 if sizes.config.train.deterministic else 4


def _in_buffers(sizes: Sizes, held: Sequence[_Held], is_first: bool) -> Iterator[_Bucket]:
    """As megatron-core fills its buckets: the last parameter first, each at a multiple of 64."""
    layout = sizes.layout
    yield from (_Bucket([each], [0], each.parameter.size, 1) for each in held if each.is_frozen)
    limit = max(40_000_000, 1_000_000 * (layout.data or 1)) if is_first and layout.replicas() > 1 else math.inf
    for is_expert in (False, True):
        buckets, shards, end = list[_Bucket](), layout.replicas(is_expert), 0
        for each in (each for each in reversed(held) if each.parameter.is_expert == is_expert and not each.is_frozen):
            if not buckets or each.is_shared or buckets[-1].held[-1].is_shared or end >= limit:
                buckets.append(_Bucket([], [], 0, shards))
                end = 0
            buckets[-1].held.append(each)
            buckets[-1].offsets.append(round_up(end, 64))
            end = round_up(end, 64) + each.parameter.size
            buckets[-1] = buckets[-1]._replace(share=round_up(end, math.lcm(shards, 128)) // shards)
        yield from buckets


def _fully_sharded(sizes: Sizes, held: Sequence[_Held]) -> Iterator[_Bucket]:
    alike: dict[object, list[_Held]] = {}
    for number, each in enumerate(held, 1):
        key = each.segments, each.parameter.is_expert, each.is_frozen, each.is_shared and number
        alike.setdefault(key, []).append(each)
    for members in alike.values():
        shards = sizes.layout.shards(members[0].parameter.is_expert)
        yield _Bucket(members, *bucket_layout((each.parameter.size for each in members), shards), shards)


def _most_gathered(sizes: Sizes, buckets: Sequence[_Bucket]) -> int:
    """In the backward pass: the weights of a segment and the one before, and its gradients and the next one's."""
    count = 1 + max(segment for bucket in buckets for segment in bucket.held[0].segments)
    weights, gradients = [0] * (count + 1), [0] * (count + 1)
    for (first, *_), _, share, shards in buckets:
        for segment in first.segments:
            weights[segment] += share * shards * sizes.element
            gradients[segment] += share * shards * _gradient_bytes(sizes) * (not first.is_frozen)
    model = sizes.model
    in_groups = model.activations_checkpoint_method != "block" and (model.activations_checkpoint_num_layers or 1) > 1
    recomputed = max(map(sum, zip(weights[1:], gradients[1:], strict=True))) * in_groups
    return recomputed + max(weights[n - 1] + weights[n] + sum(pair) for n, pair in enumerate(pairwise(gradients)))


def whole_model(config: Config) -> tuple[int, int]:
    """Its parameters, and the bytes of a checkpoint's tensors."""
    rule, frozen, parameters, stored = OPTIMIZERS.of(config.optim), frozen_names(config), 0, 0
    for name, tensor in placed_tensors(without_memory(config.model)):
        parameters += (size := math.prod((declared := declaration_of(tensor)).placement.shape))
        stored += 4 * size * (1 + len(rule.state(declared)) * (tensor.requires_grad and name not in frozen))
    return parameters, stored


def _parameters(sizes: Sizes, traces: Traces, layers: range) -> Iterator[_Held]:
    """Of a stage, in the order of `LanguageModel.parameters()`, which decides the padding."""
    model, modules, frozen = sizes.model, traces.parameters(sizes.config), traces.frozen(sizes.config)
    is_first, is_last, last = 0 in layers, layers.stop == model.num_layers, len(layers) + 1
    is_tied, kinds = model.share_embeddings_and_output_weights, kinds_of(model)
    at_both = is_tied or model.mtp_num_layers > 0  # whether both ends of the model read the word table

    def of(module: str, segment: int, like: str = "", is_shared: bool = False) -> list[_Held]:
        found = modules[like or module]
        return [_Held(each, (segment,), f"{module}.{each.name}" in frozen, is_shared) for each in found]

    *positions, table = of("embedding", 0)
    if is_first:
        yield from positions
        yield table._replace(segments=(0, last) if at_both and is_last else (0,), is_shared=at_both and not is_last)
    yield from of("decoder.positions", 0, is_shared=True)
    for segment, number in enumerate(layers, 1):
        yield from of(f"decoder.layers.{number}", segment, like=f"decoder.layers.{kinds[number]}")
    yield from of("decoder.final_norm", last) * is_last
    for number in set(model.retrieval_layers[:1]) & set(layers):
        yield from of("decoder.encoder", layers.index(number) + 1)
    if is_last:
        own, *bias = of("output", last)
        if not (is_tied and is_first):
            yield table._replace(segments=(last,), is_shared=True) if is_tied else own
        yield from bias
        yield from [table._replace(segments=(last,), is_shared=True)] * (at_both and not is_tied and not is_first)
        for each in modules["mtp_layers"]:  # the trace has another number for their layer
            name = re.sub(r"layers\.\d+", f"layers.{model.num_layers - 1}", each.name)
            yield _Held(each, (last,), f"mtp_layers.{name}" in frozen, False)
