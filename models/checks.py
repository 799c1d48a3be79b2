"""Rules for a model's options, alone and on a layout. The factory and a run both apply them."""

import math
from collections.abc import Iterable, Iterator

import shardwright.models.builtin  # noqa: F401
from shardwright.conf.advice import nearest_divisors, spell, without_effect
from shardwright.conf.model_schema import MOE_OPTIONS, OPTIONS_BY_SCALING, ROTARY_OPTIONS, SCALING_OPTIONS, ModelConfig
from shardwright.conf.schema import ParallelConfig
from shardwright.registry import ATTENTIONS, NORMS, PARTS, choice_problems

# The values that ask nothing of a part, where that is not just the default.
_OFF = {"attention_dropout": (0,), "position_embedding_type": ("none", "learned_absolute")}


def model_problems(model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
    """What keeps `model` from being built on `layout`."""
    if wrong := choice_problems(model, *PARTS):
        yield from wrong
        return
    parts = [choice.of(model) for choice in PARTS]
    for choice, part in zip(PARTS, parts, strict=True):
        others = dict.fromkeys(key for other in choice.values() for key in other.keys if key not in part.keys)
        yield from _without_effect(model, [key for key in others if key not in _OFF], choice.key.removeprefix("model."))
        for key in (key for key in others if key in _OFF and getattr(model, key) not in _OFF[key]):
            yield f"model.{key} has no effect with {choice.key}={choice.name_in(model)}; set it to {_OFF[key][0]}"
        yield from part.problems(model, layout)
    yield from _shape_problems(model)
    yield from _position_problems(model)
    yield from _alternation_problems(model)
    yield from _mtp_problems(model)
    yield from _moe_problems(model, layout)
    yield from _computation_problems(model)
    yield from _split_problems(model, layout, {k: v for part in parts for k, v in part.split_sizes(model).items()})
    yield from _pipeline_problems(model, layout)


def _without_effect(model: ModelConfig, names: Iterable[str], cause: str) -> Iterator[str]:
    """Refuse the options `names`, to which the value of the option `cause` leaves nothing to do."""
    for name in names:
        yield from without_effect(model, f"model.{name}", f"model.{cause}={spell(getattr(model, cause))}")


def _shape_problems(model: ModelConfig) -> Iterator[str]:
    heads = model.num_attention_heads
    if model.kv_channels is None and model.hidden_size % heads:
        yield (
            f"model.num_attention_heads={heads} must divide model.hidden_size={model.hidden_size}, unless "
            f"model.kv_channels is set; {nearest_divisors(heads, model.hidden_size)}"
        )
    if len(model.layer_types) != model.num_layers:
        yield f"model.layer_type has {len(model.layer_types)} entries; give 1, or {model.num_layers} for all layers"
    if not model.qk_layernorm:
        yield from _without_effect(model, ["qk_layernorm_across_heads"], "qk_layernorm")
    if not model.normalize_attention_scores:
        yield from _without_effect(model, ["query_pre_attn_scalar"], "normalize_attention_scores")
    if not issubclass(NORMS[model.normalization], NORMS["layernorm"]):
        if model.transformer_block_type == "normformer":
            yield f"normformer has a norm that tensor ranks split, which cannot be {model.normalization}; use pre_ln"
        yield from _without_effect(model, ["qk_layernorm_across_heads"], "normalization")


def _position_problems(model: ModelConfig) -> Iterator[str]:
    kind, cause = model.position_embedding_type, "position_embedding_type"
    if kind != "learned_absolute":
        yield from _without_effect(model, ["max_position_embeddings"], cause)
    if kind != "rope":
        yield from _without_effect(
            model, [name for name in ROTARY_OPTIONS if (kind, name) != ("xpos", "rotary_base")], cause
        )
    elif model.rotary_scaling_factor is None:
        yield from _without_effect(model, SCALING_OPTIONS, "rotary_scaling_factor")
    else:
        others = [name for name in SCALING_OPTIONS[1:] if name not in OPTIONS_BY_SCALING[model.rotary_scaling_type]]
        yield from _without_effect(model, others, "rotary_scaling_type")
        if model.rotary_low_freq_factor >= model.rotary_high_freq_factor:
            yield "model.rotary_low_freq_factor must be below model.rotary_high_freq_factor"
        if model.rotary_beta_slow > model.rotary_beta_fast:  # Kimi K2 has them equal
            yield "model.rotary_beta_slow must be at most model.rotary_beta_fast"
    size = ATTENTIONS.of(model).rotary_size(model)
    if kind in ("rope", "xpos", "sandwich") and (size % 2 or not size):
        fix = "model.kv_channels" if model.rotary_percentage == 1 else "model.rotary_percentage"
        yield f"{kind} positions need an even number of a head's features, not {size}; change {fix}"


def _alternation_problems(model: ModelConfig) -> Iterator[str]:
    every, options = model.global_layer_every, ["no_rope_layers", "local_rotary_base"]
    if every is None:
        yield from _without_effect(model, options, "global_layer_every")
    elif not 1 < every <= model.num_layers:
        yield f"model.global_layer_every={every} makes all layers alike; use 2 to {model.num_layers}, or null"
    elif model.position_embedding_type != "rope":
        yield from _without_effect(model, options, "position_embedding_type")
    elif model.no_rope_layers:
        yield from _without_effect(model, ["local_rotary_base"], "no_rope_layers")
    if every and not (model.sliding_window or model.no_rope_layers or model.local_rotary_base):
        yield "model.global_layer_every has no effect without sliding_window, no_rope_layers or local_rotary_base"


def _mtp_problems(model: ModelConfig) -> Iterator[str]:
    if not model.mtp_num_layers:
        yield from _without_effect(model, ["mtp_loss_scaling_factor"], "mtp_num_layers")
    elif model.arch != "transformer" or model.position_embedding_type in ("relative", "kerple"):
        yield "model.mtp_num_layers needs model.arch=transformer, and no learned position bias; set it to 0"


def _moe_problems(model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
    experts, top_k = model.num_moe_experts, model.moe_top_k
    if experts == 1:
        yield from _without_effect(model, MOE_OPTIONS, "num_moe_experts")
        yield from without_effect(layout, "parallel.expert", "model.num_moe_experts=1 (moe=mixtral turns on MoE)")
        return
    if experts % layout.expert:
        yield (
            f"parallel.expert={layout.expert} must divide model.num_moe_experts={experts}; "
            f"{nearest_divisors(layout.expert, experts)}"
        )
    if not model.moe_layers:
        key, most = (
            ("moe_dense_layers", model.num_layers - 1)
            if model.moe_dense_layers
            else ("moe_frequency", model.num_layers)
        )
        yield f"model.{key}={getattr(model, key)} leaves no MoE layer; use at most {most}"
    groups, top_groups = model.moe_groups, model.moe_top_groups
    if experts % groups or (groups > 1 and experts < 2 * groups):
        yield f"model.moe_groups={groups} must divide model.num_moe_experts={experts} into groups of two or more"
    elif not top_k * groups / experts <= top_groups <= groups and top_k <= experts:
        yield f"model.moe_top_groups={top_groups} must be from {math.ceil(top_k * groups / experts)} to {groups}"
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
    if not model.moe_expert_bias:
        yield from _without_effect(model, ["moe_bias_update_rate"], "moe_expert_bias")
    if not model.has_dense_mlp:
        yield from without_effect(model, "model.mlp", "MoE in every layer")
        yield from without_effect(model, "model.ffn_dropout", "MoE in every layer, where model.moe_dropout replaces it")
    if model.onnx_safe:
        yield "model.onnx_safe cannot export an MoE model, whose shapes depend on its input; set it to false"


def _computation_problems(model: ModelConfig) -> Iterator[str]:
    if model.has_fused_attention:
        yield from _without_effect(
            model, ["apply_query_key_layer_scaling", "masked_softmax_fusion"], "use_flash_attention"
        )
    if not model.apply_query_key_layer_scaling:
        yield from _without_effect(model, ["layer_number_offset"], "apply_query_key_layer_scaling")
    if model.activations_checkpoint_granularity != "full":
        names = ["activations_checkpoint_method"]
        if model.activations_checkpoint_num_layers != 1:  # which is NeMo's default, and what null stands for
            names.append("activations_checkpoint_num_layers")
        yield from _without_effect(model, names, "activations_checkpoint_granularity")
    if model.onnx_safe:
        yield from _without_effect(model, ["persist_layer_norm"], "onnx_safe")


def _split_problems(model: ModelConfig, layout: ParallelConfig, split: dict[str, int]) -> Iterator[str]:
    tensor = layout.tensor
    if model.moe_shared_experts:
        split["the shared experts' width"] = model.moe_shared_experts * model.expert_width
    if model.embedding_split == "hidden":
        split["model.hidden_size"] = model.hidden_size
    if uneven := [f"{key}={size}" for key, size in split.items() if size % tensor]:
        fix = nearest_divisors(tensor, *split.values())
        yield f"parallel.tensor={tensor} must divide {' and '.join(uneven)}; {fix}"


def _pipeline_problems(model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
    pipeline, virtual, layers = layout.pipeline, layout.virtual_pipeline, model.num_layers
    if pipeline > layers:
        yield f"parallel.pipeline={pipeline} leaves a stage without a layer; use at most {layers}"
    elif pipeline * virtual > layers:
        yield (
            f"parallel.pipeline={pipeline} × parallel.virtual_pipeline={virtual} leaves a stage without one of "
            f"model.num_layers={layers}; for virtual_pipeline, use at most {layers // pipeline}"
        )
    if pipeline > 1 and model.parent_model_type == "encoder_and_decoder":
        yield "model.parent_model_type=encoder_and_decoder would give stages to an encoder; use parallel.pipeline=1"
