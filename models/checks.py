"""The rules for a model's keys, alone and on a layout. The factory and a run both apply them."""

import math
from collections.abc import Iterable, Iterator

from shardwright.conf.advice import nearest_divisors, without_effect
from shardwright.conf.model_schema import MOE_OPTIONS, ModelConfig
from shardwright.conf.schema import ParallelConfig
from shardwright.models.layer_checks import ignored_key_problems, keys_without_effect, layer_problems
from shardwright.models.pattern import pattern_problems
from shardwright.models.spec import ModelSpec, model_spec
from shardwright.registry import ACTIVATIONS, ARCHITECTURES, MLPS, NORMS, PARTS, choice_problems


def spec_problems(model: ModelConfig) -> list[str]:
    """Return the reasons why the keys describe no `ModelSpec` at all."""
    problems = choice_problems(model, *PARTS) or list(pattern_problems(model))
    if len(model.layer_types) != model.num_layers:
        count = len(model.layer_types)
        problems.append(f"model.layer_type has {count} entries; give 1, or {model.num_layers} for all layers")
    return problems


def model_problems(model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
    """Yield a sentence, with the fix, for each reason why `model` cannot be built on `layout`."""
    if problems := spec_problems(model):
        yield from problems
        return
    spec = model_spec(model)
    for registry in (ARCHITECTURES, MLPS, NORMS, ACTIVATIONS):
        yield from ignored_key_problems(model, registry)
        yield from registry.of(model).problems(model, layout)
    yield from _architecture_problems(spec)
    yield from layer_problems(spec, layout)
    yield from _local_and_global_problems(model)
    yield from _mtp_problems(model)
    yield from _moe_problems(spec, layout)
    yield from _computation_problems(model)
    yield from _tensor_problems(spec, layout)
    yield from _pipeline_problems(model, layout)


def _architecture_problems(spec: ModelSpec) -> Iterator[str]:
    model = spec.model
    if model.layer_pattern and not spec.architecture.supports_layer_pattern:
        yield f"model.arch={model.arch} has one kind of mixer; set model.layer_pattern=null"
    if model.mtp_num_layers and not spec.architecture.supports_mtp:
        yield f"model.arch={model.arch} has no multi-token prediction; set model.mtp_num_layers=0"
    if spec.retrieval_layers:
        yield from keys_without_effect(model, ["qk_clip", "attn_logit_softcapping", "attention_output_gate"], "arch")
    if spec.retrieval_layers and not all(layer.mixer.supports_retrieval for layer in spec.all_layers):
        yield f"model.attention={model.attention} cannot be part of model.arch={model.arch}; use model.attention=gqa"


def _local_and_global_problems(model: ModelConfig) -> Iterator[str]:
    period = model.global_layer_every
    rope_keys = ["no_rope_layers", "local_rotary_base"]
    if period is None:
        yield from keys_without_effect(model, rope_keys, "global_layer_every")
    elif not 1 < period <= model.num_layers:
        yield f"model.global_layer_every={period} makes all layers alike; use 2 to {model.num_layers}, or null"
    elif model.position_embedding_type != "rope":
        yield from keys_without_effect(model, rope_keys, "position_embedding_type")
    elif model.no_rope_layers:
        yield from keys_without_effect(model, ["local_rotary_base"], "no_rope_layers")
    if period and not (model.sliding_window or model.no_rope_layers or model.local_rotary_base):
        yield "model.global_layer_every has no effect without sliding_window, no_rope_layers or local_rotary_base"


def _mtp_problems(model: ModelConfig) -> Iterator[str]:
    if not model.mtp_num_layers:
        yield from keys_without_effect(model, ["mtp_loss_scaling_factor"], "mtp_num_layers")
    elif model.has_learned_attention_bias:
        yield "model.mtp_num_layers cannot be used with a learned position bias; set it to 0"


def _moe_problems(spec: ModelSpec, layout: ParallelConfig) -> Iterator[str]:
    model = spec.model
    experts = model.num_moe_experts
    if not model.has_experts:
        yield from keys_without_effect(model, MOE_OPTIONS, "num_moe_experts")
        yield from without_effect(layout, "parallel.expert", "model.num_moe_experts=1 (moe=mixtral turns on MoE)")
        return
    if experts % layout.expert:
        yield (
            f"parallel.expert={layout.expert} must divide model.num_moe_experts={experts}; "
            f"{nearest_divisors(layout.expert, experts)}"
        )
    if not spec.moe_layers and model.moe_dense_layers:
        yield f"model.moe_dense_layers={model.moe_dense_layers} leaves no MoE layer; use at most {model.num_layers - 1}"
    elif not spec.moe_layers:
        yield f"model.moe_frequency={model.moe_frequency} leaves no MoE layer; use at most {model.num_layers}"
    yield from _router_problems(model)
    if not spec.has_dense_mlp:
        yield from without_effect(model, "model.mlp", "MoE in every layer")
        yield from without_effect(model, "model.ffn_dropout", "MoE in every layer, where model.moe_dropout replaces it")
    if model.onnx_safe:
        yield "model.onnx_safe cannot export an MoE model, whose shapes depend on its input; set it to false"


def _router_problems(model: ModelConfig) -> Iterator[str]:
    experts = model.num_moe_experts
    top_k = model.moe_top_k
    groups = model.moe_groups
    fewest_top_groups = math.ceil(top_k * groups / experts)
    if experts % groups or (groups > 1 and experts < 2 * groups):
        yield f"model.moe_groups={groups} must divide model.num_moe_experts={experts} into groups of two or more"
    elif top_k <= experts and not fewest_top_groups <= model.moe_top_groups <= groups:
        yield f"model.moe_top_groups={model.moe_top_groups} must be from {fewest_top_groups} to {groups}"
    if groups > 1 and model.router == "sinkhorn":
        yield "Sinkhorn routing has no groups; set model.moe_router=softmax or sigmoid"
    if top_k > experts:
        yield f"model.moe_top_k={top_k} must be at most model.num_moe_experts={experts}"
    if model.router == "sinkhorn" and (top_k > 1 or model.moe_expert_bias):
        yield "Sinkhorn routing is top-1 only, and takes no expert bias; set model.moe_router=softmax or sigmoid"
    if model.moe_renormalize and top_k == 1:
        yield (
            "model.moe_renormalize makes a single expert's weight 1, so the router would not learn; set it to "
            "false, or raise model.moe_top_k"
        )
    if not model.moe_shared_experts:
        yield from keys_without_effect(model, ["moe_shared_expert_gate"], "moe_shared_experts")
    if not model.moe_expert_bias:
        yield from keys_without_effect(model, ["moe_bias_update_rate"], "moe_expert_bias")


def _computation_problems(model: ModelConfig) -> Iterator[str]:
    if model.has_fused_attention:
        unfused_keys = ["apply_query_key_layer_scaling", "masked_softmax_fusion"]
        yield from keys_without_effect(model, unfused_keys, "use_flash_attention")
    if not model.apply_query_key_layer_scaling:
        yield from keys_without_effect(model, ["layer_number_offset"], "apply_query_key_layer_scaling")
    if model.activations_checkpoint_granularity != "full":
        keys = ["activations_checkpoint_method"]
        if model.activations_checkpoint_num_layers != 1:  # That is NeMo's default, and what null stands for.
            keys.append("activations_checkpoint_num_layers")
        yield from keys_without_effect(model, keys, "activations_checkpoint_granularity")
    if model.onnx_safe:
        yield from keys_without_effect(model, ["persist_layer_norm"], "onnx_safe")


def _tensor_problems(spec: ModelSpec, layout: ParallelConfig) -> Iterator[str]:
    sizes = dict.fromkeys(_split_sizes(spec))
    if uneven := [f"{name}={size}" for name, size in sizes if size % layout.tensor]:
        fix = nearest_divisors(layout.tensor, *(size for _, size in sizes))
        yield f"parallel.tensor={layout.tensor} must divide {' and '.join(uneven)}; {fix}"


def _split_sizes(spec: ModelSpec) -> Iterable[tuple[str, int]]:
    """Yield the name and the value of each size that tensor ranks split."""
    model = spec.model
    for layer in spec.all_layers:
        yield from layer.mixer.split_sizes(layer.model).items()
    for layer in spec.all_layers:
        yield from layer.feed_forward.split_sizes(layer.model).items()
    for registry in (ARCHITECTURES, NORMS, ACTIVATIONS):
        yield from registry.of(model).split_sizes(model).items()
    if model.embedding_split == "hidden":
        yield "model.hidden_size", model.hidden_size


def _pipeline_problems(model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
    layers = model.num_layers
    if layout.pipeline > layers:
        yield f"parallel.pipeline={layout.pipeline} leaves a stage without a layer; use at most {layers}"
    elif layout.pipeline * layout.virtual_pipeline > layers:
        yield (
            f"parallel.pipeline={layout.pipeline} × parallel.virtual_pipeline={layout.virtual_pipeline} leaves a stage "
            f"without one of model.num_layers={layers}; for virtual_pipeline, use at most {layers // layout.pipeline}"
        )
    if layout.pipeline > 1 and model.parent_model_type == "encoder_and_decoder":
        yield "model.parent_model_type=encoder_and_decoder would give stages to an encoder; use parallel.pipeline=1"
