"""Translating Megatron-LM's flags to the keys of an experiment.

Where a flag is absent, Megatron-LM's default is written out. Where it could not be read, its keys are left to fill in.
"""

import math
import re
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.parse import REQUIRED, as_sequence, defaults
from shardwright.convert.families.table import Json
from shardwright.convert.hf_config import parse_config
from shardwright.convert.megatron.family import MEGATRON, UNSUPPORTED_ARGS
from shardwright.convert.megatron.flags import NEGATIONS, Flags, as_flag, to_fill_in
from shardwright.convert.megatron.schedule import schedule_keys
from shardwright.errors import UserError

USE_THE_LOG = "a log of the run, with the list of arguments that Megatron-LM prints at start"


class _DirectFlag(NamedTuple):
    """A flag whose value is that of one of our keys."""

    key: str
    default: Any = None  # Megatron-LM's, where it must be written out


_DIRECT_FLAGS = {
    "seed": _DirectFlag("seed", 1234),
    "tensor_model_parallel_size": _DirectFlag("parallel.tensor"),
    "pipeline_model_parallel_size": _DirectFlag("parallel.pipeline"),
    "context_parallel_size": _DirectFlag("parallel.context"),
    "expert_model_parallel_size": _DirectFlag("parallel.expert"),
    "num_virtual_stages_per_pipeline_rank": _DirectFlag("parallel.virtual_pipeline"),
    "reset_attention_mask": _DirectFlag("model.reset_attention_mask"),
    "fp32_residual_connection": _DirectFlag("model.fp32_residual_connection"),
    "recompute_granularity": _DirectFlag("model.activations_checkpoint_granularity"),
    "recompute_method": _DirectFlag("model.activations_checkpoint_method"),
    "recompute_num_layers": _DirectFlag("model.activations_checkpoint_num_layers"),
    "global_batch_size": _DirectFlag("train.global_batch_size"),
    "micro_batch_size": _DirectFlag("train.micro_batch_size"),
    "seq_length": _DirectFlag("train.seq_length"),
    "vocab_size": _DirectFlag("model.vocab_size"),
    "deterministic_mode": _DirectFlag("train.deterministic"),
    "weight_decay": _DirectFlag("optim.weight_decay", 0.01),
    "adam_beta1": _DirectFlag("optim.beta1", 0.9),
    "adam_beta2": _DirectFlag("optim.beta2", 0.999),
    "adam_eps": _DirectFlag("optim.eps", 1e-8),
    "clip_grad": _DirectFlag("optim.clip_grad", 1.0),
    "eval_interval": _DirectFlag("eval.every"),
    "save_interval": _DirectFlag("checkpoint.every"),
}
# These keys are derived from flags, as are those of the model and the schedule.
_FLAGS_BY_DERIVED_KEY = {
    "train.precision": ("fp8_format", "bf16", "fp16"),
    "train.skip_steps": ("iterations_to_skip",),
    "optim.name": ("optimizer",),
    "parallel.sequence": ("sequence_parallel",),
    "parallel.virtual_pipeline": ("num_layers_per_virtual_pipeline_stage",),
    "parallel.shard": ("use_torch_fsdp2", "use_megatron_fsdp"),
    "model.activations_checkpoint_granularity": ("recompute_activations",),
    "data.val_path": ("valid_data_path",),
    "data.val_fraction": ("split",),
}
_MODEL_FLAGS = {
    *(MEGATRON.keys.keys() - UNSUPPORTED_ARGS.keys()),
    *NEGATIONS.values(),
    "swiglu",
    "squared_relu",
    "group_query_attention",
    "max_position_embeddings",
    "apply_layernorm_1p",
    "layernorm_zero_centered_gamma",
    "layernorm_epsilon",
    "use_rotary_position_embeddings",
    "use_rope_scaling",
    "rotary_seq_len_interpolation_factor",
    "moe_router_pre_softmax",
}
# These flags of widely used forks change the model. Their values here are those that turn them off.
_FORK_FLAGS: Json = {
    "attention_head_type": "multihead",
    **dict.fromkeys(("glu_activation", "num_key_value_heads", "num_attention_heads_kv", "rope_theta")),
    **dict.fromkeys(("embed_layernorm", "use_alibi_position_embeddings", "xielu", "geglu", "post_layer_norm"), False),
    **dict.fromkeys(("parallel_attn", "parallel_layernorm", "use_rms_norm", "use_post_ln"), False),
}
_UNTRANSLATED_MODEL_FLAGS = UNSUPPORTED_ARGS | _FORK_FLAGS
# For some of those flags we have an option that the user can set by hand.
_SIMILAR_OPTIONS = {
    "multi_latent_attention": "model.attention=mla",
    "mtp_num_layers": "model.mtp_num_layers",
    "moe_router_num_groups": "model.moe_groups",
    "softmax_type": "model.attention_sinks",
    **dict.fromkeys(("no_rope_freq", "window_attn_skip_freq"), "model.global_layer_every"),
    **dict.fromkeys(("attention_head_type", "num_key_value_heads", "num_attention_heads_kv"), "model.num_query_groups"),
    **dict.fromkeys(("glu_activation", "geglu"), "model.activation"),
    "use_alibi_position_embeddings": "model.position_embedding_type",
    "rope_theta": "model.rotary_base",
    "use_rms_norm": "model.normalization",
}
_FORK_POSITION_TYPES = {"absolute": "learned_absolute", "rotary": "rope", "alibi": "none"}


def experiment_keys(flags: Flags, where: str) -> Json:
    """Return the values of an experiment by dotted keys, taking from `flags` those that it uses."""
    _check_model_is_readable(flags, where)
    model = _take_model(flags, where)
    model_defaults = defaults(ModelConfig)
    keys = {f"model.{name}": value for name, value in asdict(model).items() if value != model_defaults.get(name)}
    for name, flag in _DIRECT_FLAGS.items():
        keys[flag.key] = flags.placeholder(name) or flags.take(name, flag.default)
    # Megatron-LM's default batch size depends on the number of GPUs, and it has no default sequence length.
    for name in ("global_batch_size", "seq_length"):
        keys[f"train.{name}"] = keys[f"train.{name}"] or to_fill_in(name)
    global_batch_size = keys["train.global_batch_size"]
    keys |= _parallel_keys(flags, keys, model)
    keys |= _data_keys(flags)
    keys |= _validation_keys(flags, global_batch_size, keys["train.seq_length"])
    keys |= schedule_keys(flags, global_batch_size if isinstance(global_batch_size, int) else None)
    keys["train.precision"] = _take_precision(flags)
    # With Muon the flag remains, so that the user gets its advice.
    keys["optim.name"] = "muon" if flags.remaining.get("optimizer") in ("muon", "dist_muon") else None
    flags.take_if("optimizer", "adam")
    keys |= _logger_keys(flags)
    if skipped := flags.take("iterations_to_skip"):
        keys["train.skip_steps"] = as_sequence(skipped)
    for key, names in _FLAGS_BY_DERIVED_KEY.items():
        if placeholder := flags.placeholder(*names):
            keys[key] = placeholder
    return {key: value for key, value in keys.items() if value is not None}


def _check_model_is_readable(flags: Flags, where: str) -> None:
    """Refuse unless all flags of the model are known. Its keys depend on one another, so none can be left open."""
    advice = f"Give its variables after its name, as NAME=VALUE or as NAME= for an empty one. Or give {USE_THE_LOG}."
    if flags.opaque_words:
        words = ", ".join(dict.fromkeys(flags.opaque_words))
        raise UserError(f"{where} passes {words}, which may hold any flags. {advice}")
    absent = sorted({"num_layers", "hidden_size", "num_attention_heads"} - flags.remaining.keys())
    unreadable = sorted(flags.unreadable.keys() & {*_MODEL_FLAGS, *_UNTRANSLATED_MODEL_FLAGS})
    if absent or unreadable:
        listed = [f"{as_flag(name)} ({flags.unreadable[name]})" for name in unreadable]
        listed += [as_flag(name) for name in absent if name not in unreadable]
        raise UserError(f"{where} gives no value to {', '.join(listed)} that can be read without running it. {advice}")


def _take_model(flags: Flags, where: str) -> ModelConfig:
    """Take the flags of the model, and note in `flags` those that the result does not reflect."""
    for name, off_value in _UNTRANSLATED_MODEL_FLAGS.items():
        if flags.take(name, off_value) not in (off_value, 0):
            hint = f": see {_SIMILAR_OPTIONS[name]}" if name in _SIMILAR_OPTIONS else ""
            flags.model_changes.append(as_flag(name) + hint)
    args = {name: flags.take(name) for name in _MODEL_FLAGS}
    if args["moe_router_load_balancing_type"] not in (None, "aux_loss", "none"):
        flags.put_back("moe_router_load_balancing_type")
    if not args["moe_expert_capacity_factor"]:
        flags.take("moe_token_drop_policy")  # No token is dropped, so the policy has no effect.
    elif not flags.take_if("moe_token_drop_policy", "position"):
        flags.put_back("moe_token_drop_policy")
    for name in ("window_size", "moe_layer_freq"):
        if isinstance(args[name], str):
            args[name] = _parse_numbers(args[name])
    position_type = args["position_embedding_type"]
    args["position_embedding_type"] = _FORK_POSITION_TYPES.get(position_type, position_type)
    args["padded_vocab_size"] = 1  # The table needs a value, which --vocab-size or the tokenizer replaces.
    model = parse_config(args, MEGATRON, where).model
    return replace(model, position_embedding_type="alibi") if position_type == "alibi" else model


def _parse_numbers(text: str) -> list[int] | str:
    """Parse `4095,0`, or a sum of lists such as `([0]*3+[1]*58)`. Any other text is returned, and refused later."""
    numbers = []
    for term_text in re.sub(r"^\(|\)$|\s", "", text).split("+"):
        term = re.fullmatch(r"\[?(?P<numbers>\d+(?:,\d+)*)\]?(?:\*(?P<repeats>\d{1,4}))?", term_text)
        if not term:
            return text
        numbers += [int(number) for number in term["numbers"].split(",")] * int(term["repeats"] or 1)
    return numbers


def _parallel_keys(flags: Flags, direct_keys: Json, model: ModelConfig) -> Json:
    """Take the flags for parallelism and recomputation that are not among the `direct_keys`."""
    keys: Json = {}
    if flags.take("sequence_parallel") and direct_keys["parallel.tensor"] not in (None, 1):
        keys["parallel.sequence"] = True
    if layers_per_stage := flags.take("num_layers_per_virtual_pipeline_stage"):
        if placeholder := flags.placeholder("pipeline_model_parallel_size"):
            keys["parallel.virtual_pipeline"] = placeholder
        else:
            pipeline_size = direct_keys["parallel.pipeline"] or 1
            keys["parallel.virtual_pipeline"] = model.num_layers // (pipeline_size * layers_per_stage)
    if flags.take("use_torch_fsdp2") or flags.take("use_megatron_fsdp"):
        keys["parallel.shard"] = "full"
    if flags.take("recompute_activations"):
        keys["model.activations_checkpoint_granularity"] = "selective"
    return keys


def _data_keys(flags: Flags) -> Json:
    """Take the flags for the training data and the tokenizer."""
    paths = as_sequence(flags.take("data_path") or flags.take("train_data_path") or REQUIRED)
    # A run refuses a bare ??? as its data. As its tokenizer, that leaves the choice to the checkpoint or the corpus.
    keys: Json = {"data.path": paths[0] if len(paths) == 1 else paths, "data.tokenizer": REQUIRED}
    alternates_weights_and_paths = len(paths) % 2 == 0 and all(isinstance(word, int | float) for word in paths[::2])
    if alternates_weights_and_paths:
        keys["data.path"] = paths[1::2]
        keys["data.weights"] = paths[::2]
    if flags.take_if("tokenizer_type", "HuggingFaceTokenizer"):
        keys["data.tokenizer"] = flags.placeholder("tokenizer_model") or flags.take("tokenizer_model", REQUIRED)
    return keys


def _validation_keys(flags: Flags, global_batch_size: int | str, seq_length: int | str) -> Json:
    """Take the flags for the validation data. A size that is a text is unknown."""
    keys: Json = {}
    if valid_data_path := flags.take("valid_data_path"):
        weights_and_paths = as_sequence(valid_data_path)
        keys["data.val_path"] = [word for word in weights_and_paths if isinstance(word, str)]
        if keys["data.val_path"] != weights_and_paths:
            flags.put_back("valid_data_path")
    elif split := flags.take("split"):
        shares = [float(share) for share in re.findall(r"[\d.]+", str(split))]
        keys["data.val_fraction"] = round(sum(shares[1:]) / sum(shares), 9)
    eval_iters = flags.take("eval_iters")
    if keys.get("data.val_fraction") != 0 and (eval_iters or flags.placeholder("eval_iters")):
        factors = (eval_iters, global_batch_size, seq_length)
        is_known = all(isinstance(factor, int) for factor in factors)
        keys["data.val_tokens"] = math.prod(factors) if is_known else to_fill_in("eval_iters")
    return keys


def _take_precision(flags: Flags) -> str:
    """Take all flags for the precision. fp8 comes first, because it is given together with --bf16."""
    given = [name for name in _FLAGS_BY_DERIVED_KEY["train.precision"] if flags.take(name)]
    return given[0].removesuffix("_format") if given else "fp32"


def _logger_keys(flags: Flags) -> Json:
    """Take the flags for the logger. A logger changes no result, so one that could not be read is left out."""
    if project := flags.take("wandb_project"):
        return {"logger.kind": "wandb", "logger.project": project, "logger.entity": flags.take("wandb_entity")}
    if flags.take("tensorboard_dir"):
        return {"logger.kind": "tensorboard"}
    return {}
