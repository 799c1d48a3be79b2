"""From Megatron-LM's flags to an experiment's keys.

Where a flag is absent, its default there is written out. Where it could not be read, its keys are left to fill in.
"""

import math
import re
from dataclasses import asdict, replace

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.parse import REQUIRED, as_sequence, defaults
from shardwright.convert.families.table import Json
from shardwright.convert.hf_config import model_of
from shardwright.convert.megatron.family import MEGATRON, NEUTRAL
from shardwright.convert.megatron.flags import NEGATIONS, Flags, spelled, to_fill_in
from shardwright.convert.megatron.schedule import schedule_keys
from shardwright.errors import UserError

USE_THE_LOG = "a log of the run, with the list of arguments that Megatron-LM prints at start"
_SAME = {
    "seed": ("seed", 1234),
    "tensor_model_parallel_size": ("parallel.tensor", None),
    "pipeline_model_parallel_size": ("parallel.pipeline", None),
    "context_parallel_size": ("parallel.context", None),
    "expert_model_parallel_size": ("parallel.expert", None),
    "num_virtual_stages_per_pipeline_rank": ("parallel.virtual_pipeline", None),
    "reset_attention_mask": ("model.reset_attention_mask", None),
    "fp32_residual_connection": ("model.fp32_residual_connection", None),
    **{f"recompute_{x}": (f"model.activations_checkpoint_{x}", None) for x in ("granularity", "method", "num_layers")},
    **{name: (f"train.{name}", None) for name in ("global_batch_size", "micro_batch_size", "seq_length")},
    "vocab_size": ("model.vocab_size", None),
    "deterministic_mode": ("train.deterministic", None),
    "weight_decay": ("optim.weight_decay", 0.01),
    "adam_beta1": ("optim.beta1", 0.9),
    "adam_beta2": ("optim.beta2", 0.999),
    "adam_eps": ("optim.eps", 1e-8),
    "clip_grad": ("optim.clip_grad", 1.0),
    "eval_interval": ("eval.every", None),
    "save_interval": ("checkpoint.every", None),
}
# The other keys that follow from flags, beside those of the model and the schedule.
_FOLLOWS_FROM = {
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
_OF_THE_MODEL = {
    *(MEGATRON.keys.keys() - NEUTRAL.keys()),
    *NEGATIONS.values(),
    *("swiglu", "squared_relu", "group_query_attention", "max_position_embeddings"),
    *("apply_layernorm_1p", "layernorm_zero_centered_gamma", "layernorm_epsilon"),
    *("use_rotary_position_embeddings", "use_rope_scaling"),
    *("rotary_seq_len_interpolation_factor", "moe_router_pre_softmax"),
}
# Flags of widely used forks that change the model, with the value that leaves it plain.
_OF_FORKS: Json = {
    "attention_head_type": "multihead",
    **dict.fromkeys(("glu_activation", "num_key_value_heads", "num_attention_heads_kv", "rope_theta")),
    **dict.fromkeys(("embed_layernorm", "use_alibi_position_embeddings", "xielu", "geglu", "post_layer_norm"), False),
    **dict.fromkeys(("parallel_attn", "parallel_layernorm", "use_rms_norm", "use_post_ln"), False),
}
_PLAIN = NEUTRAL | _OF_FORKS
_OURS = {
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
_POSITIONS_OF_FORKS = {"absolute": "learned_absolute", "rotary": "rope", "alibi": "none"}


def experiment(flags: Flags, where: str) -> Json:
    """By dotted keys. It takes the flags that it uses."""
    _refuse_unread_model(flags, where)
    model = _model(flags, where)
    usual = defaults(ModelConfig)
    keys = {f"model.{name}": value for name, value in asdict(model).items() if value != usual.get(name)}
    keys |= {key: flags.gap(name) or flags.take(name, default) for name, (key, default) in _SAME.items()}
    for name in ("global_batch_size", "seq_length"):  # the first depends on the GPUs there, and the second is needed
        keys[f"train.{name}"] = keys[f"train.{name}"] or to_fill_in(name)
    batch = keys["train.global_batch_size"]
    keys |= _layout(flags, keys, model) | _data(flags, keys)
    keys |= schedule_keys(flags, batch if isinstance(batch, int) else None)
    precisions = [name for name in _FOLLOWS_FROM["train.precision"] if flags.take(name)]
    keys["train.precision"] = [*precisions, "fp32"][0].removesuffix("_format")
    keys["optim.name"] = "muon" if flags.left.get("optimizer") in ("muon", "dist_muon") else None
    flags.take_if("optimizer", "adam")
    if project := flags.take("wandb_project"):  # a logger changes no result, so one that was not read is left out
        keys |= {"logger.kind": "wandb", "logger.project": project, "logger.entity": flags.take("wandb_entity")}
    elif flags.take("tensorboard_dir"):
        keys["logger.kind"] = "tensorboard"
    if skipped := flags.take("iterations_to_skip"):
        keys["train.skip_steps"] = as_sequence(skipped)
    keys |= {key: gap for key, names in _FOLLOWS_FROM.items() if (gap := flags.gap(*names))}
    return {key: value for key, value in keys.items() if value is not None}


def _refuse_unread_model(flags: Flags, where: str) -> None:
    """A model's keys depend on each other, so none can be written unless all of its flags are known."""
    advice = f"Give its variables after its name, as NAME=VALUE or as NAME= for an empty one. Or give {USE_THE_LOG}."
    needed = {"num_layers", "hidden_size", "num_attention_heads"} - flags.left.keys()
    unknown = sorted(flags.unknown.keys() & {*_OF_THE_MODEL, *_PLAIN})
    if flags.opaque:
        words = ", ".join(dict.fromkeys(flags.opaque))
        raise UserError(f"{where} passes {words}, which may hold any flags. {advice}")
    if needed or unknown:
        listed = [f"{spelled(name)} ({flags.unknown[name]})" for name in unknown]
        listed += [spelled(name) for name in sorted(needed) if name not in unknown]
        raise UserError(f"{where} gives no value to {', '.join(listed)} that can be read without running it. {advice}")


def _model(flags: Flags, where: str) -> ModelConfig:
    for name, plain in _PLAIN.items():
        if flags.take(name, plain) not in (plain, 0):
            flags.changing.append(spelled(name) + (f": see {_OURS[name]}" if name in _OURS else ""))
    args = {name: flags.take(name) for name in _OF_THE_MODEL}
    if not args["moe_expert_capacity_factor"]:
        flags.take("moe_token_drop_policy")  # no token is dropped
    if args["moe_router_load_balancing_type"] not in (None, "aux_loss", "none"):
        flags.left["moe_router_load_balancing_type"] = True
    if args["moe_expert_capacity_factor"] and not flags.take_if("moe_token_drop_policy", "position"):
        flags.left["moe_token_drop_policy"] = True
    for name in ("window_size", "moe_layer_freq"):
        if isinstance(args[name], str):
            args[name] = _numbers(args[name])
    positions = args["position_embedding_type"]
    args |= {"padded_vocab_size": 1, "position_embedding_type": _POSITIONS_OF_FORKS.get(positions, positions)}
    model = model_of(args, MEGATRON, where)[0]
    return replace(model, position_embedding_type="alibi") if positions == "alibi" else model


def _numbers(text: str) -> list[int] | str:
    """From `4095,0`, or from a sum of lists such as `([0]*3+[1]*58)`. Another text stays, and is refused."""
    terms = [
        re.fullmatch(r"\[?(\d+(?:,\d+)*)\]?(?:\*(\d{1,4}))?", term)
        for term in re.sub(r"^\(|\)$|\s", "", text).split("+")
    ]
    if not all(terms):
        return text
    return [int(number) for term in terms if term for number in term[1].split(",") * int(term[2] or 1)]


def _layout(flags: Flags, keys: Json, model: ModelConfig) -> Json:
    found: Json = {}
    if flags.take("sequence_parallel") and keys["parallel.tensor"] not in (None, 1):
        found["parallel.sequence"] = True
    if layers := flags.take("num_layers_per_virtual_pipeline_stage"):
        gap = flags.gap("pipeline_model_parallel_size")
        found["parallel.virtual_pipeline"] = gap or model.num_layers // ((keys["parallel.pipeline"] or 1) * layers)
    if flags.take("use_torch_fsdp2") or flags.take("use_megatron_fsdp"):
        found["parallel.shard"] = "full"
    if flags.take("recompute_activations"):
        found["model.activations_checkpoint_granularity"] = "selective"
    return found


def _data(flags: Flags, keys: Json) -> Json:
    paths = as_sequence(flags.take("data_path") or flags.take("train_data_path") or REQUIRED)
    # A run refuses a bare ??? as its data. As its tokenizer, that leaves the choice to the checkpoint or the corpus.
    found: Json = {"data.path": paths[0] if len(paths) == 1 else paths, "data.tokenizer": REQUIRED}
    if len(paths) % 2 == 0 and all(isinstance(weight, int | float) for weight in paths[::2]):
        found |= {"data.path": paths[1::2], "data.weights": paths[::2]}
    if flags.take_if("tokenizer_type", "HuggingFaceTokenizer"):
        found["data.tokenizer"] = flags.gap("tokenizer_model") or flags.take("tokenizer_model", REQUIRED)
    if held_out := flags.take("valid_data_path"):
        found["data.val_path"] = [path for path in as_sequence(held_out) if isinstance(path, str)]
        flags.left |= {"valid_data_path": True} if found["data.val_path"] != as_sequence(held_out) else {}
    elif split := flags.take("split"):
        shares = [float(share) for share in re.findall(r"[\d.]+", str(split))]
        found["data.val_fraction"] = round(sum(shares[1:]) / sum(shares), 9)
    sizes = flags.take("eval_iters"), keys["train.global_batch_size"], keys["train.seq_length"]
    if found.get("data.val_fraction") != 0 and (sizes[0] or flags.gap("eval_iters")):
        is_known = all(isinstance(size, int) for size in sizes)
        found["data.val_tokens"] = math.prod(sizes) if is_known else to_fill_in("eval_iters")
    return found
