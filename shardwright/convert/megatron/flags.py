"""The values of Megatron-LM's flags, which of them could not be read, and what to say about those that are left."""

import re
import shlex
from contextlib import suppress
from typing import Any, Self

from shardwright.conf.parse import REQUIRED
from shardwright.convert.families.table import Json
from shardwright.convert.megatron.family import NEUTRAL
from shardwright.convert.megatron.script import CONDITIONAL

NEGATIONS = {"disable_bias_linear": "add_bias_linear", "no_bias_gelu_fusion": "bias_gelu_fusion"}
# These choose only how Megatron-LM computes, which we choose ourselves.
_NEEDLESS = re.compile(
    r"use_(distributed_optimizer|mcore_models|flash_attn|cpu_initialization)|(no_)?overlap_.*|tp_comm_.*|.*_fusion|"
    r"transformer_impl|attention_(backend|softmax_in_fp32)|moe_(grouped_gemm|token_dispatcher_type|router_dtype)|"
    r"distributed_backend|accumulate_allreduce_grads_in_fp32|calculate_per_token_loss|exit_signal_handler|async_save|"
    r"make_vocab_size_divisible_by|log_(interval|throughput)|ckpt_format|manual_gc.*|no_position_embedding|"
    r"no_create_attention_mask_in_dataloader|apply_query_key_layer_scaling"
)
# Flags that take no value, so that a variable after them holds further flags.
_SWITCHES = re.compile(
    r"(use|no|disable|add|apply|overlap|reset|untie)_.*|bf16|fp16|swiglu|squared_relu|sequence_parallel|qk_layernorm|"
    r"group_query_attention|fp32_residual_connection|deterministic_mode|recompute_activations|"
    r"moe_router_(pre_softmax|enable_expert_bias)"
)
# Flags that do take one. After any other, a variable may be its value or further flags.
_VALUED = re.compile(
    r"(.*_)?(dir|path|file|interval|size|iters|samples|name|project|entity|type|style|format|layers|heads|groups|lr|"
    r"decay|dropout|coeff|std|eps|epsilon|beta\d|fraction|length|embeddings|base|percent|factor|model|impl|backend|"
    r"workers|mins|minutes|method|granularity|experts|topk|freq|channels|checkpoint|by|function|scale|stage|rank)|"
    r"save|load|seed|split|clip_grad|normalization|optimizer"
)
_VARIABLE = re.compile(r"\$([\w@*]+|\(\.\.\.\))")
_PATHS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")
_LISTS = (*_PATHS, "iterations_to_skip", "rampup_batch_size")
_ADVICE = {
    "save": "a run is saved in run.dir",
    "load": "a run resumes by itself, and init_from= starts one from Megatron-LM's weights",
    **dict.fromkeys(("tokenizer_model", "vocab_file"), "data.tokenizer takes a tokenizer.json or a Hugging Face name"),
    "lr_decay_style": "choose one of ours as optim.schedule",
    "lr_wsd_decay_style": "our wsd decays linearly",
    "optimizer": "AdamW takes its place",
    "muon_momentum": "with Muon, set optim.options.momentum",
    "moe_router_load_balancing_type": "our load-balancing loss is over a micro-batch, like their aux_loss",
    "moe_token_drop_policy": "here an expert at capacity drops the later positions",
    "valid_data_path": "its weights are left out, and each source counts by its size",
    "rampup_batch_size": "our ramp rises by its first size, which must divide the last, and at even steps, not samples",
    "step_batch_size_schedule": "each of the stages may have its own train.global_batch_size",
    "exit_duration_in_mins": "a run saves and stops before launcher.time",
}
_ABOUT_MUON = "our Muon has Nesterov momentum of 0.95 and scales its updates otherwise, so tune optim.lr again"
# A printed list has hundreds of defaults. Of what is left of it, only these and those with advice are worth a line.
_CHANGE_TRAINING = re.compile(
    r"eod_mask_loss|reset_position_ids|lr_warmup_init|decoupled_(min_)?lr|weight_decay_incr_style|fim_data|qk_clip|"
    r"init_method_xavier_uniform|embedding_init_method_std|moe_input_jitter_eps|no_weight_decay_cond_type|fp4|"
    r"data_args_path|per_split_data_args_path|pretrained_checkpoint"
)


class Flags:
    """Of one run. Those that nothing has taken in the end have no equal."""

    def __init__(self) -> None:
        self.left: Json = {}
        self.unread: list[str] = []  # for want of a variable
        self.unknown: dict[str, str] = {}  # the flags among those, with what they depend on
        self.opaque: list[str] = []  # words that may hold any flags
        self.changing: list[str] = []
        self.has_defaults = False  # beside the flags that the user gave

    @classmethod
    def of_words(cls, words: list[str]) -> Self:
        """From a command line, in which `training_words` has marked what it could not tell."""
        flags, listed = cls(), [("", list[str]())]
        for word in filter(None, words):
            if word.startswith("--"):
                name, _, value = word[2:].partition("=")
                listed.append((name.replace("-", "_"), [value] if value else []))
            else:
                listed[-1][1].append(word)
        for name, values in listed:
            flags._add(name, values)
        flags.unread = [f"{spelled(name)} {cause}" for name, cause in flags.unknown.items()]
        return flags

    @classmethod
    def of_printed(cls, values: Json) -> Self:
        """From the list that Megatron-LM prints, in which a flag that was not given is None, False or empty."""
        flags = cls()
        flags.has_defaults = True
        for name, value in values.items():
            if name in _LISTS and isinstance(value, list):
                value = [_parsed(str(item)) for item in value]
            if name in NEGATIONS.values() or not (value is False or value in (None, [])):
                flags.left[name] = value
        flags.take_if("weight_decay_incr_style", "constant")
        return flags

    def _add(self, flag: str, values: list[str]) -> None:
        """As in argparse, a flag that is given again replaces the earlier."""
        flag, _, variable = flag.partition(CONDITIONAL)
        count = _count_of_values(flag, values)
        self.opaque += [word for word in values[count:] if "$" in word] + [f"--{flag}"] * ("$" in flag)
        name = NEGATIONS.get(flag, flag)
        self.left.pop(name, None)
        self.unknown.pop(name, None)
        if variable:
            self.unknown[name] = f"in ${variable}, which is set under a condition"
        elif any("$" in value for value in values[:count]):
            self.unknown[name] = " ".join(values[:count])
        elif name:
            parsed = [_parsed(value) for value in values]
            self.left[name] = parsed[0] if len(parsed) == 1 else parsed or flag not in NEGATIONS

    def take(self, name: str, default: Any = None) -> Any:
        return self.left.pop(name, default)

    def take_if(self, name: str, *values: Any) -> bool:
        return self.left.get(name) in values and self.take(name) is not None

    def gap(self, *names: str) -> str | None:
        """What to write for a key that follows from these flags, if one of them could not be read."""
        unknown = [name for name in names if name in self.unknown]
        return to_fill_in(*unknown) if unknown else None

    def without_equal(self) -> list[str]:
        advice = dict(_ADVICE)
        if has_muon := "muon" in str(self.left.get("optimizer")):
            advice["optimizer"] = _ABOUT_MUON
        names = [name for name in self.left if not _NEEDLESS.fullmatch(name)]
        if self.has_defaults:
            names = [name for name in names if self.left[name] and (name in advice or _CHANGE_TRAINING.fullmatch(name))]
            names = [name for name in names if has_muon or name != "muon_momentum"]
        return [spelled(name) + (f": {advice[name]}" if name in advice else "") for name in names]

    def needless(self) -> list[str]:
        return [] if self.has_defaults else [spelled(name) for name in self.left if _NEEDLESS.fullmatch(name)]


def to_fill_in(*names: str) -> str:
    """A value that a run refuses. Hydra would replace a bare ??? with our default."""
    return " ".join([REQUIRED, *map(spelled, names)])


def _count_of_values(name: str, words: list[str]) -> int:
    """How many of the words after a flag are certain to be its values."""
    if not name or NEUTRAL.get(name) is False or _SWITCHES.fullmatch(name):
        return 0
    if name == "rampup_batch_size":
        return 3
    if name in _LISTS:  # a variable there is the first value, a weight's path or a path's weight, or may be flags
        is_weighted = len(words) % 2 == 0 and any(not isinstance(_parsed(word), str) for word in words[::2])
        variables = [at for at, word in enumerate(words) if at and _VARIABLE.fullmatch(word)]
        return variables[0] if variables and not is_weighted else len(words)
    return 0 if words and _VARIABLE.fullmatch(words[0]) and not _VALUED.fullmatch(name) else 1


def as_flags(args: Json) -> str:
    """Those of a model's `args` that it needs on a command line."""
    unused = ("rope_scaling_factor",) * (not args["use_rope_scaling"]) + ("moe_",) * (not args["num_experts"])
    unused += ("layernorm_", "add_position_embedding", "seq_length", "init_", "hidden_dropout", "attention_dropout")
    unused += ("moe_aux", "moe_z", "moe_router_load", "make_", "softmax_type", *NEGATIONS.values())
    words = [spelled(flag) for flag, name in NEGATIONS.items() if not args[name]]
    for name, value in args.items():
        if value is not None and value is not False and not name.startswith(unused):
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            words += [spelled(name), shlex.quote(f"[{text}]" if isinstance(value, list) else text)][
                : 1 + (value is not True)
            ]
    return " ".join(words)


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parsed(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text
