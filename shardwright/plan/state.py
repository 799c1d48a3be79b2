"""The bytes of a rank's weights, gradients and optimizer state: exact, with the buckets' padding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.conf.schema import Config
from shardwright.models.language_model import meta_model
from shardwright.optim.groups import frozen_names
from shardwright.parallel.adapters import is_adapter
from shardwright.parallel.exact_sums import buffer_dtype
from shardwright.parallel.placement import Declaration, declaration_of, placed_tensors
from shardwright.parallel.replicas import owned_elements
from shardwright.plan.buckets import Bucket, ddp_buckets, fsdp_bucket
from shardwright.plan.stage_parameters import StageKind, StageParameters
from shardwright.plan.stages import Sizes
from shardwright.plan.trace import Traces
from shardwright.registry import OPTIMIZERS
from shardwright.training.building import requested_kernels

_FP32 = 4  # bytes
_FP8_CASTS = 2  # A step keeps a byte of each weight for the forward pass, and one for the backward pass.


class StateBytes(NamedTuple):
    """What a rank keeps of the model for a whole run, and what its update takes. Sizes are in bytes unless noted."""

    weights: int
    gradients: int
    optimizer: int  # master weights and the rule's state
    dense: int  # the number of trained elements outside experts, before sharding
    experts: int  # the same within experts
    gathered: int  # the most that FSDP holds whole at once
    updating: int  # the temporary memory of an update
    update_flops: int  # of all the ranks of its stages


class _StageState(NamedTuple):
    """One stage's part of `StateBytes`."""

    weights: int
    gradients: int
    optimizer: int
    dense: int
    experts: int
    gathered: int
    masters: int  # the bytes of fp32 weights that the rank updates
    update_flops: int
    trained: list[Declaration]


class StateCounter:
    """Counts the state of a layout's pipeline ranks. Their replicas differ in which parameters their shards cover."""

    def __init__(self, sizes: Sizes, traces: Traces, replica: int = 0, expert_replica: int = 0) -> None:
        self._sizes = sizes
        self._replica = replica
        self._expert_replica = expert_replica
        self._rule = OPTIMIZERS.of(sizes.config.optim)
        self._is_fsdp = sizes.layout.shard == "full"
        self._gradient_bytes = buffer_dtype(requested_kernels(sizes.config.train)).itemsize
        self._parameters = StageParameters(sizes.config, traces)
        self._stages: dict[StageKind, _StageState] = {}

    def of_rank(self, pipeline_rank: int) -> StateBytes:
        stages = [self._of_stage(layers) for layers in self._sizes.layers[pipeline_rank]]
        trained = [declared for stage in stages for declared in stage.trained]
        updating = self._rule.working_bytes(trained, self._sizes.element)
        if self._sizes.config.train.health_every > 0:
            # The health metrics keep a copy of the master weights during an update.
            updating += sum(stage.masters for stage in stages)
        return StateBytes(
            weights=sum(stage.weights for stage in stages),
            gradients=sum(stage.gradients for stage in stages),
            optimizer=sum(stage.optimizer for stage in stages),
            dense=sum(stage.dense for stage in stages),
            experts=sum(stage.experts for stage in stages),
            gathered=max(stage.gathered for stage in stages),
            updating=updating,
            update_flops=sum(stage.update_flops for stage in stages),
        )

    def _of_stage(self, layers: range) -> _StageState:
        stage = self._parameters.kind_of(layers)
        if stage not in self._stages:
            layout = self._sizes.layout
            if self._is_fsdp:
                buckets = [fsdp_bucket(contents, layout) for contents in self._parameters.fsdp_buckets(stage)]
            else:
                buckets = ddp_buckets(self._parameters.in_order(stage), layout, stage.is_first)
            self._stages[stage] = self._count(buckets)
        return self._stages[stage]

    def _count(self, buckets: Sequence[Bucket]) -> _StageState:
        element = self._sizes.element
        trained_buckets = [bucket for bucket in buckets if not bucket.is_frozen]
        # FSDP keeps only a shard of a bucket, with the weights in fp32. ZeRO-1 keeps all of it.
        kept = sum(bucket.shard_size if self._is_fsdp else bucket.size for bucket in trained_buckets)
        weights = kept * (_FP32 if self._is_fsdp else element)
        weights += sum(bucket.shard_size for bucket in buckets if bucket.is_frozen) * element

        if not self._is_fsdp:
            parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
            weights += _FP8_CASTS * sum(parameter.size for parameter in parameters if parameter.is_fp8)

        masters = rule_state = 0
        trained = []
        for bucket in trained_buckets:
            shard = (self._expert_replica if bucket.is_expert else self._replica) % bucket.shards
            for parameter, offset in zip(bucket.parameters, bucket.offsets, strict=True):
                owned = len(owned_elements(parameter.size, offset, shard, bucket.shard_size))
                masters += _FP32 * owned
                rule_state += _FP32 * owned * len(self._rule.state(parameter.declared))
                trained.append(parameter.declared)
        # With FSDP, and in fp32, the master weights are the weights themselves.
        has_separate_masters = element < _FP32 and not self._is_fsdp
        return _StageState(
            weights=weights,
            gradients=kept * self._gradient_bytes,
            optimizer=rule_state + (masters if has_separate_masters else 0),
            dense=sum(bucket.size for bucket in trained_buckets if not bucket.is_expert),
            experts=sum(bucket.size for bucket in trained_buckets if bucket.is_expert),
            gathered=self._most_gathered(buckets) if self._is_fsdp else 0,
            masters=masters,
            update_flops=sum(map(self._rule.flops, trained)),
            trained=trained,
        )

    def _most_gathered(self, buckets: Sequence[Bucket]) -> int:
        """Return the most bytes that FSDP holds whole.

        That is in a segment's backward pass: its weights and the previous segment's, its gradients and the next one's.
        """
        count = 1 + max(segment for bucket in buckets for segment in bucket.segments)
        # The extra zero stands both for the segment before the first and for the one after the last.
        weights = [0] * (count + 1)
        gradients = [0] * (count + 1)
        for bucket in buckets:
            for segment in bucket.segments:
                weights[segment] += bucket.size * self._sizes.element
                if not bucket.is_frozen:
                    gradients[segment] += bucket.size * self._gradient_bytes
        most = max(weights[n - 1] + weights[n] + gradients[n] + gradients[n + 1] for n in range(count))
        model = self._sizes.model
        if model.activations_checkpoint_method != "block" and (model.activations_checkpoint_num_layers or 1) > 1:
            # While a group of layers is recomputed, one more segment is whole.
            most += max(weights[n] + gradients[n] for n in range(1, count + 1))
        return most


class ModelSize(NamedTuple):
    parameters: int
    checkpoint_bytes: int  # of the stored tensors


def model_size(config: Config) -> ModelSize:
    """Count the whole model's parameters, and the bytes of its weights and optimizer state in a checkpoint."""
    rule = OPTIMIZERS.of(config.optim)
    frozen = frozen_names(config)
    parameters = checkpoint_bytes = 0
    model = meta_model(config.model)
    for name, tensor in placed_tensors(model):
        declared = declaration_of(tensor)
        size = math.prod(declared.placement.shape)
        states = len(rule.state(declared)) if tensor.requires_grad and name not in frozen else 0
        parameters += size
        if is_adapter(name) or not model.spec.has_adapters:
            checkpoint_bytes += _FP32 * size * (1 + states)
    return ModelSize(parameters, checkpoint_bytes)
