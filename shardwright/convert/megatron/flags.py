"""From Megatron-LM's flags to an experiment's keys. Where a flag is absent, its default there is written out."""

import re
import shlex
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.parse import as_sequence, defaults
from shardwright.convert.families.table import Json
from shardwright.convert.hf_config import model_of
from shardwright.convert.megatron.family import MEGATRON, NEUTRAL
from shardwright.errors import UserError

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
    "train_iters": ("train.steps", None),
    "deterministic_mode": ("train.deterministic", None),
    "lr": ("optim.lr", None),
    "lr_warmup_iters": ("optim.warmup_steps", 0),
    "lr_wsd_decay_iters": ("optim.decay_steps", None),
    "weight_decay": ("optim.weight_decay", 0.01),
    "adam_beta1": ("optim.beta1", 0.9),
    "adam_beta2": ("optim.beta2", 0.999),
    "adam_eps": ("optim.eps", 1e-8),
    "clip_grad": ("optim.clip_grad", 1.0),
    "eval_interval": ("eval.every", None),
    "save_interval": ("checkpoint.every", None),
    "wandb_project": ("logger.project", None),
    "wandb_entity": ("logger.entity", None),
}
_NEGATIONS = {"disable_bias_linear": "add_bias_linear", "no_bias_gelu_fusion": "bias_gelu_fusion"}
_OF_THE_MODEL = {
    *(MEGATRON.keys.keys() - NEUTRAL.keys()),
    *_NEGATIONS.values(),
    *("swiglu", "squared_relu", "group_query_attention", "max_position_embeddings"),
    *("apply_layernorm_1p", "layernorm_epsilon", "use_rotary_position_embeddings", "use_rope_scaling"),
    *("rotary_seq_len_interpolation_factor", "moe_router_pre_softmax"),
}
# These choose only how Megatron-LM computes, which we choose ourselves.
_NEEDLESS = re.compile(
    r"use_(distributed_optimizer|mcore_models|flash_attn|cpu_initialization)|(no_)?overlap_.*|tp_comm_.*|.*_fusion|"
    r"transformer_impl|attention_(backend|softmax_in_fp32)|moe_(grouped_gemm|token_dispatcher_type|router_dtype)|"
    r"distributed_backend|accumulate_allreduce_grads_in_fp32|calculate_per_token_loss|exit_signal_handler|async_save|"
    r"make_vocab_size_divisible_by|log_(interval|throughput)|ckpt_format|manual_gc.*|no_position_embedding|"
    r"no_create_attention_mask_in_dataloader|apply_query_key_layer_scaling"
)
_OURS = {
    "multi_latent_attention": "model.attention=mla",
    "mtp_num_layers": "model.mtp_num_layers",
    "moe_router_num_groups": "model.moe_groups",
    "softmax_type": "model.attention_sinks",
    **dict.fromkeys(("no_rope_freq", "window_attn_skip_freq"), "model.global_layer_every"),
}
# Flags that take no value, so that a variable after them holds further flags.
_SWITCHES = re.compile(
    r"(use|no|disable|add|apply|overlap|reset|untie)_.*|bf16|fp16|swiglu|squared_relu|sequence_parallel|qk_layernorm|"
    r"group_query_attention|fp32_residual_connection|deterministic_mode|recompute_activations|"
    r"moe_router_(pre_softmax|enable_expert_bias)"
)
_LISTS = ("data_path", "train_data_path", "valid_data_path", "iterations_to_skip", "rampup_batch_size")
_ADVICE = {
    "save": "a run is saved in run.dir",
    "load": "a run resumes by itself, and init_from= starts one from Megatron-LM's weights",
    **dict.fromkeys(("tokenizer_model", "vocab_file"), "data.tokenizer takes a tokenizer.json or a Hugging Face name"),
    "lr_decay_iters": "the learning rate decays over all of train.steps",
    "lr_decay_samples": "the learning rate decays over all of train.steps",
    "lr_wsd_decay_style": "our wsd decays linearly",
    "optimizer": "our Muon has Nesterov momentum of 0.95 and scales its updates otherwise, so tune optim.lr again",
    "muon_momentum": "set optim.options.momentum",
    "moe_router_load_balancing_type": "our load-balancing loss is over a micro-batch, like their aux_loss",
    "moe_token_drop_policy": "here an expert at capacity drops the later positions",
    "valid_data_path": "its weights are left out, and each source counts by its size",
    "rampup_batch_size": "see train.ramp_batch_size and train.ramp_steps",
    "exit_duration_in_mins": "a run saves and stops before launcher.time",
}


class Flags:
    """Of one command line. Those that nothing has taken in the end have no equal."""

    def __init__(self, words: list[str]) -> None:
        self.left: Json = {}
        self.unread: list[str] = []  # for want of a variable
        self.unknown: set[str] = set()  # the flags among those
        self.changing: list[str] = []
        listed: dict[str, list[str]] = {"": (values := [])}
        for word in words:
            if word.startswith("--"):
                name, _, value = word[2:].partition("=")
                values = listed[name.replace("-", "_")] = [value] if value else []
            else:
                values.append(word)
        for name, values in listed.items():
            count = len(values) if name in _LISTS else 0 if not name or _is_switch(name) else 1
            self.unread += [f"{word}, which may hold flags" for word in values[count:] if "$" in word]
            if any("$" in value for value in values[:count]):
                self.unread.append(" ".join([_spelled(name), *values[:count]]))
                self.unknown.add(name)
            elif name:
                parsed = [_parsed(value) for value in values if "$" not in value]
                found = parsed[0] if len(parsed) == 1 else parsed or name not in _NEGATIONS
                self.left[_NEGATIONS.get(name, name)] = found

    def take(self, name: str, default: Any = None) -> Any:
        return self.left.pop(name, default)

    def take_if(self, name: str, *values: Any) -> bool:
        return self.left.get(name) in values and self.take(name) is not None

    def without_equal(self) -> list[str]:
        names = [name for name in self.left if not _NEEDLESS.fullmatch(name)]
        return [_spelled(name) + f": {_ADVICE[name]}" if name in _ADVICE else _spelled(name) for name in names]

    def needless(self) -> list[str]:
        return [_spelled(name) for name in self.left if _NEEDLESS.fullmatch(name)]


def _is_switch(name: str) -> bool:
    return NEUTRAL.get(name) is False or bool(_SWITCHES.fullmatch(name))


def as_flags(args: Json) -> str:
    """Those of a model's `args` that it needs on a command line."""
    unused = ("rope_scaling_factor",) * (not args["use_rope_scaling"]) + ("moe_",) * (not args["num_experts"])
    unused += ("layernorm_", "add_position_embedding", "seq_length", "init_", "hidden_dropout", "attention_dropout")
    unused += ("moe_aux", "moe_z", "moe_router_load", "make_", "softmax_type", *_NEGATIONS.values())
    words = [_spelled(flag) for flag, name in _NEGATIONS.items() if not args[name]]
    for name, value in args.items():
        if value is not None and value is not False and not name.startswith(unused):
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            words += [_spelled(name), shlex.quote(f"[{text}]" if isinstance(value, list) else text)][
                : 1 + (value is not True)
            ]
    return " ".join(words)


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parsed(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def experiment(flags: Flags, where: str) -> Json:
    """By dotted keys. It takes the flags that it uses."""
    missing = [name for name in ("num_layers", "hidden_size", "num_attention_heads") if name not in flags.left]
    if missing := sorted({*missing, *flags.unknown & _OF_THE_MODEL}):
        raise UserError(
            f"{where} gives no value to {', '.join(map(_spelled, missing))} that can be read without running it. "
            "Give the variables that it needs after its name, as NAME=VALUE."
        )
    model = _model(flags, where)
    usual = defaults(ModelConfig)
    keys = {f"model.{name}": value for name, value in asdict(model).items() if value != usual.get(name)}
    keys |= {
        key: "???" if name in flags.unknown else flags.take(name, default) for name, (key, default) in _SAME.items()
    }
    keys["train.global_batch_size"] = keys["train.global_batch_size"] or "???"  # there it depends on the GPUs
    keys |= {"model.vocab_size": flags.take("vocab_size")} | _layout(flags, keys, model) | _data(flags, keys)
    keys |= _schedule(flags, keys)
    precisions = [name for name in ("fp8_format", "bf16", "fp16") if flags.take(name)]
    keys["train.precision"] = [*precisions, "fp32"][0].removesuffix("_format")
    keys["optim.name"] = "muon" if flags.left.get("optimizer") in ("muon", "dist_muon") else None
    flags.take_if("optimizer", "adam")
    if keys["logger.project"]:
        keys["logger.kind"] = "wandb"
    elif flags.take("tensorboard_dir"):
        keys["logger.kind"] = "tensorboard"
    if skipped := flags.take("iterations_to_skip"):
        keys["train.skip_steps"] = as_sequence(skipped)
    return {key: value for key, value in keys.items() if value is not None}


def _model(flags: Flags, where: str) -> ModelConfig:
    for name in [name for name in NEUTRAL if flags.left.get(name, NEUTRAL[name]) != NEUTRAL[name]]:
        flags.changing.append(_spelled(name) + (f": see {_OURS[name]}" if name in _OURS else ""))
    flags.left = {name: value for name, value in flags.left.items() if name not in NEUTRAL}
    args = {name: flags.take(name) for name in _OF_THE_MODEL}
    if args["moe_router_load_balancing_type"] not in (None, "aux_loss", "none"):
        flags.left["moe_router_load_balancing_type"] = True
    if args["moe_expert_capacity_factor"] and not flags.take_if("moe_token_drop_policy", "position"):
        flags.left["moe_token_drop_policy"] = True
    for name in ("window_size", "moe_layer_freq"):
        if isinstance(args[name], str):
            args[name] = _numbers(args[name])
    return model_of(args | {"padded_vocab_size": 1}, MEGATRON, where)[0]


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
        found["parallel.virtual_pipeline"] = model.num_layers // ((keys["parallel.pipeline"] or 1) * layers)
    if flags.take("use_torch_fsdp2") or flags.take("use_megatron_fsdp"):
        found["parallel.shard"] = "full"
    if flags.take("recompute_activations"):
        found["model.activations_checkpoint_granularity"] = "selective"
    return found


def _data(flags: Flags, keys: Json) -> Json:
    paths = as_sequence(flags.take("data_path") or flags.take("train_data_path") or "???")
    found: Json = {"data.path": paths[0] if len(paths) == 1 else paths, "data.tokenizer": "???"}
    if len(paths) % 2 == 0 and all(isinstance(weight, int | float) for weight in paths[::2]):
        found |= {"data.path": paths[1::2], "data.weights": paths[::2]}
    if flags.take_if("tokenizer_type", "HuggingFaceTokenizer"):
        found["data.tokenizer"] = flags.take("tokenizer_model", "???")
    if held_out := flags.take("valid_data_path"):
        found["data.val_path"] = [path for path in as_sequence(held_out) if isinstance(path, str)]
        flags.left |= {"valid_data_path": True} if found["data.val_path"] != as_sequence(held_out) else {}
    elif split := flags.take("split"):
        shares = [float(share) for share in re.findall(r"[\d.]+", str(split))]
        found["data.val_fraction"] = round(sum(shares[1:]) / sum(shares), 9)
    if isinstance(batch := keys["train.global_batch_size"], int) and flags.left.get("eval_iters"):
        found["data.val_tokens"] = flags.take("eval_iters") * batch * (keys["train.seq_length"] or 1)
    return found


def _schedule(flags: Flags, keys: Json) -> Json:
    found: Json = {}
    counted = {"train_samples": "train.steps", "lr_warmup_samples": "optim.warmup_steps"}
    if isinstance(batch := keys["train.global_batch_size"], int):
        for name, key in (counted | {"lr_wsd_decay_samples": "optim.decay_steps"}).items():
            found |= {key: flags.take(name) // batch} if name in flags.left else {}
        flags.take_if("lr_decay_samples", (found.get("train.steps") or 0) * batch)
    steps = found.get("train.steps", keys["train.steps"])
    if isinstance(steps, int) and "lr_warmup_fraction" in flags.left:
        found["optim.warmup_steps"] = round(flags.take("lr_warmup_fraction") * flags.left.get("lr_decay_iters", steps))
    flags.take_if("lr_decay_iters", steps)
    style = flags.left.get("lr_decay_style", "linear")
    flags.take_if("lr_decay_style", "constant", "linear", "cosine", "WSD")
    found["optim.schedule"] = "???" if "lr_decay_style" in flags.left else style.lower()
    if style == "WSD" and not flags.take_if("lr_wsd_decay_style", "linear"):
        flags.left.setdefault("lr_wsd_decay_style", "exponential")
    if keys["optim.lr"] not in (None, "???") and style != "constant":
        found["optim.min_lr_ratio"] = round(flags.take("min_lr", 0) / keys["optim.lr"], 9)
    return found | {"train.steps": steps or "???", "optim.lr": keys["optim.lr"] or "???"}
