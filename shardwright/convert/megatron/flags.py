"""The flags of a Megatron-LM run: their values, which could not be read, and advice on those without an equivalent."""

import re
from contextlib import suppress
from typing import Any, Self

from shardwright.conf.parse import REQUIRED
from shardwright.convert.families.table import Json
from shardwright.convert.megatron.family import UNSUPPORTED_ARGS
from shardwright.convert.megatron.script import CONDITIONAL_MARK

# These flags set an argument of another name to False.
NEGATIONS = {"disable_bias_linear": "add_bias_linear", "no_bias_gelu_fusion": "bias_gelu_fusion"}
# These choose only how Megatron-LM computes, which we choose ourselves.
_NEEDLESS = re.compile(
    r"use_(distributed_optimizer|mcore_models|flash_attn|cpu_initialization)|(no_)?overlap_.*|tp_comm_.*|.*_fusion|"
    r"transformer_impl|attention_(backend|softmax_in_fp32)|moe_(grouped_gemm|token_dispatcher_type|router_dtype)|"
    r"distributed_backend|accumulate_allreduce_grads_in_fp32|calculate_per_token_loss|exit_signal_handler|async_save|"
    r"make_vocab_size_divisible_by|log_(interval|throughput)|ckpt_format|manual_gc.*|no_position_embedding|"
    r"no_create_attention_mask_in_dataloader|apply_query_key_layer_scaling"
)
# These flags take no value, so a variable after them holds further flags.
_SWITCHES = re.compile(
    r"(use|no|disable|add|apply|overlap|reset|untie)_.*|bf16|fp16|swiglu|squared_relu|sequence_parallel|qk_layernorm|"
    r"group_query_attention|fp32_residual_connection|deterministic_mode|recompute_activations|"
    r"moe_router_(pre_softmax|enable_expert_bias)"
)
# These flags take a value. After a flag of neither kind, a variable may be its value or further flags.
_VALUED = re.compile(
    r"(.*_)?(dir|path|file|interval|size|iters|samples|name|project|entity|type|style|format|layers|heads|groups|lr|"
    r"decay|dropout|coeff|std|eps|epsilon|beta\d|fraction|length|embeddings|base|percent|factor|model|impl|backend|"
    r"workers|mins|minutes|method|granularity|experts|topk|freq|channels|checkpoint|by|function|scale|stage|rank)|"
    r"save|load|seed|split|clip_grad|normalization|optimizer"
)
_VARIABLE = re.compile(r"\$([\w@*]+|\(\.\.\.\))")
_PATH_FLAGS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")
_LIST_FLAGS = (*_PATH_FLAGS, "iterations_to_skip", "rampup_batch_size")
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
# A printed list has hundreds of defaults. Only these, and those with advice, are worth reporting if they remain.
_CHANGE_TRAINING = re.compile(
    r"eod_mask_loss|reset_position_ids|lr_warmup_init|decoupled_(min_)?lr|weight_decay_incr_style|fim_data|qk_clip|"
    r"init_method_xavier_uniform|embedding_init_method_std|moe_input_jitter_eps|no_weight_decay_cond_type|fp4|"
    r"data_args_path|per_split_data_args_path|pretrained_checkpoint"
)


class Flags:
    """The flags of one run, by the names of their arguments.

    The translation takes the flags that it uses. Those that remain in the end have no equivalent in shardwright.
    """

    def __init__(self, includes_defaults: bool = False) -> None:
        self.includes_defaults = includes_defaults
        """True if there are values not only for the flags that the user gave."""
        self.remaining: Json = {}
        """The values of the flags that have not been taken yet."""
        self.unreadable: dict[str, str] = {}
        """The flags whose values only running the script could tell, each with what it depends on."""
        self.opaque_words: list[str] = []
        """The words of the command line that may hold any flags."""
        self.model_changes: list[str] = []
        """Notes on the flags that change the model in a way that the translation lacks."""

    @classmethod
    def from_words(cls, words: list[str]) -> Self:
        """Parse a command line, in which `training_words` has marked what it could not tell."""
        flags = cls()
        flag = ""  # Words before the first flag belong to none.
        values: list[str] = []
        for word in words:
            if word.startswith("--"):
                flags._add(flag, values)
                name, _, value = word.removeprefix("--").partition("=")
                flag = name.replace("-", "_")
                values = [value] if value else []
            elif word:
                values.append(word)
        flags._add(flag, values)
        return flags

    @classmethod
    def from_printed(cls, values: Json) -> Self:
        """Take over the list that Megatron-LM prints, in which a flag that was not given is None, False or empty."""
        flags = cls(includes_defaults=True)
        for name, value in values.items():
            if name in _LIST_FLAGS and isinstance(value, list):
                value = [_parse_word(str(item)) for item in value]
            is_absent = value is False or value in (None, [])
            if not is_absent or name in NEGATIONS.values():
                flags.remaining[name] = value
        flags.take_if("weight_decay_incr_style", "constant")
        return flags

    def _add(self, flag: str, words: list[str]) -> None:
        """Record a flag and the words that follow it. As in argparse, a repeated flag replaces the earlier one."""
        flag, _, conditional_variable = flag.partition(CONDITIONAL_MARK)
        num_values = _count_values(flag, words)
        self.opaque_words += [word for word in words[num_values:] if "$" in word]
        if "$" in flag:
            self.opaque_words.append(f"--{flag}")
        name = NEGATIONS.get(flag, flag)
        self.remaining.pop(name, None)
        self.unreadable.pop(name, None)
        if conditional_variable:
            self.unreadable[name] = f"in ${conditional_variable}, which is set under a condition"
        elif any("$" in word for word in words[:num_values]):
            self.unreadable[name] = " ".join(words[:num_values])
        elif name:
            self.remaining[name] = _value_of(flag, words)

    def take(self, name: str, default: Any = None) -> Any:
        """Return a flag's value, and mark the flag as used."""
        return self.remaining.pop(name, default)

    def take_if(self, name: str, *values: Any) -> bool:
        """Take a flag if it has one of these values, and tell whether it was taken."""
        return self.remaining.get(name) in values and self.take(name) is not None

    def put_back(self, name: str, value: Any = True) -> None:
        """Have a flag reported as lacking an equivalent, although it has been taken or was not given."""
        self.remaining[name] = value

    def placeholder(self, *names: str) -> str | None:
        """Return what to write for a key that depends on these flags if any is unreadable, and otherwise None."""
        unreadable = [name for name in names if name in self.unreadable]
        return to_fill_in(*unreadable) if unreadable else None

    def unreadable_notes(self) -> list[str]:
        return [f"{as_flag(name)} {cause}" for name, cause in self.unreadable.items()]

    def without_equivalent(self) -> list[str]:
        """List the remaining flags that matter, with advice where there is some."""
        uses_muon = "muon" in str(self.remaining.get("optimizer"))
        advice = _ADVICE | {"optimizer": _ABOUT_MUON} if uses_muon else _ADVICE
        names = [name for name in self.remaining if not _NEEDLESS.fullmatch(name)]
        if self.includes_defaults:
            names = [name for name in names if self.remaining[name]]
            names = [name for name in names if name in advice or _CHANGE_TRAINING.fullmatch(name)]
            names = [name for name in names if uses_muon or name != "muon_momentum"]
        return [f"{as_flag(name)}: {advice[name]}" if name in advice else as_flag(name) for name in names]

    def needless(self) -> list[str]:
        """List the remaining flags that the user gave and that only choose how Megatron-LM computes."""
        if self.includes_defaults:
            return []
        return [as_flag(name) for name in self.remaining if _NEEDLESS.fullmatch(name)]


def to_fill_in(*names: str) -> str:
    """Return a value that names these flags and that a run refuses. Hydra would replace a bare ??? with our default."""
    return " ".join([REQUIRED, *map(as_flag, names)])


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _count_values(flag: str, words: list[str]) -> int:
    """Count the words after a flag that are certain to be its values, and not variables that hold further flags."""
    if not flag or UNSUPPORTED_ARGS.get(flag) is False or _SWITCHES.fullmatch(flag):
        return 0
    if flag == "rampup_batch_size":
        return 3
    if flag in _LIST_FLAGS:
        # A variable is a value if it comes first, or in a list of weights and paths. Any other may hold flags.
        is_weighted = len(words) % 2 == 0 and any(not isinstance(_parse_word(word), str) for word in words[::2])
        later_variables = [index for index, word in enumerate(words) if index and _VARIABLE.fullmatch(word)]
        return later_variables[0] if later_variables and not is_weighted else len(words)
    if words and _VARIABLE.fullmatch(words[0]) and not _VALUED.fullmatch(flag):
        return 0
    return 1


def _value_of(flag: str, words: list[str]) -> Any:
    """Return the value of a flag's argument: a boolean if no words follow, one value, or a list."""
    if not words:
        return flag not in NEGATIONS
    values = [_parse_word(word) for word in words]
    return values[0] if len(values) == 1 else values


def _parse_word(word: str) -> Any:
    """Return a word as an int or a float if it is one, and otherwise as it is."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(word)
    return word
