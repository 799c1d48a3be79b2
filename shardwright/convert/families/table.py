"""What a family's table is made of, and the parts that several share. No torch here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwright.conf.model_schema import OPTIONS_BY_SCALING, ModelConfig

if TYPE_CHECKING:
    from shardwright.convert.tensors import Lazy

Json = dict[str, Any]
Tensors = dict[str, "Lazy"]
FULL, SLIDING = "full_attention", "sliding_attention"


class Key(NamedTuple):
    """A key of config.json that is one of our options, such as `options.kv_lora_rank`, and transformers' default."""

    option: str
    default: Any = None


class Choice(NamedTuple):
    """A key of config.json, each of whose values stands for some of our options."""

    meanings: Mapping[Any, Mapping[str, Any]]
    default: Any


def only(value: Any) -> Choice:
    return Choice({value: {}}, value)


@dataclass(frozen=True)
class Link:
    """One of our tensors, or a module's weight and bias, and its parts under their names.

    `{n}` is a layer and `{e}` an expert. The parts are the logical matrices that it declares: in `qkv` the queries,
    keys and values, and in a gated `fc1` the value and the gate. A name that is repeated holds those parts one after
    another; a single name holds the rows in our order.
    """

    ours: str
    theirs: str  # names, between spaces
    transposed: bool = False


@dataclass(frozen=True)
class Family:
    name: str  # `model_type`
    architecture: str
    prefix: str  # of all tensors but the output layer. A model that was saved without its head lacks it.
    keys: Mapping[str, Key | Choice]
    links: tuple[Link, ...]
    options: Mapping[str, Any] = field(default_factory=dict)  # that all its models have
    requires: tuple[str, ...] = ()  # options that none of its models leaves open
    buffers: str = r".*\.rotary_emb\.inv_freq"  # tensors that an import passes over
    heads_divide_hidden: bool = False
    # Its quirks: from config.json to what `keys` can read and back, and from the tensors of `links` to files' and back.
    reading: Callable[[Json], Json] = dict
    writing: Callable[[Json, ModelConfig], Json] = lambda config, model: config
    packing: Callable[[Tensors, ModelConfig], Tensors] = lambda tensors, model: tensors
    unpacking: Callable[[Tensors, ModelConfig], Tensors] = lambda tensors, model: tensors


def layer(theirs: str, names: Mapping[str, str], transposed: bool = False) -> tuple[Link, ...]:
    return tuple(
        Link(f"decoder.layers.{{n}}.{ours}", " ".join(theirs + part for part in parts.split()), transposed)
        for ours, parts in names.items()
    )


def _activations(usual_tanh: str, **names: str) -> dict[str, dict[str, Any]]:
    """An export takes the first spelling that fits."""
    tanh = dict.fromkeys((usual_tanh, "gelu_new", "gelu_pytorch_tanh", "gelu_fast"), names["gelu"])
    return {theirs: {"activation": ours, "openai_gelu": theirs in tanh} for theirs, ours in (names | tanh).items()}


GATED = _activations("gelu_pytorch_tanh", silu="swiglu", swish="swiglu", gelu="geglu", relu="reglu", sigmoid="glu")
PLAIN = _activations("gelu_new", gelu="gelu", quick_gelu="approx-gelu", relu2="squared-relu")
SIZES = {
    "vocab_size": Key("vocab_size"),
    "hidden_size": Key("hidden_size"),
    "intermediate_size": Key("ffn_hidden_size"),
    "num_hidden_layers": Key("num_layers"),
    "num_attention_heads": Key("num_attention_heads"),
    "tie_word_embeddings": Key("share_embeddings_and_output_weights", False),
    "attention_dropout": Key("attention_dropout", 0.0),
}


def scaling(*kinds: str) -> dict[str, Key | Choice]:
    """The keys of these kinds of RoPE scaling. They are nested in config.json, and `hf_config.py` lifts them out."""
    meanings: dict[str, Json] = {"default": {"rotary_scaling_factor": None}}
    meanings |= {kind: {"rotary_scaling_type": kind} for kind in kinds}
    keys: dict[str, Key | Choice] = {"rope_type": Choice(meanings, "default"), "factor": Key("rotary_scaling_factor")}
    for option in dict.fromkeys(option for kind in kinds for option in OPTIONS_BY_SCALING[kind]):
        keys[scaling_key(option)] = Key(option, getattr(ModelConfig, option))
    return {f"rope_scaling.{key}": rule for key, rule in keys.items()}


def scaling_key(option: str) -> str:
    return option.removeprefix("rotary_").replace("max_positions", "max_position_embeddings")


def layer_types(model: ModelConfig) -> list[str]:
    return [SLIDING if model.sliding_window and not model.is_global(n) else FULL for n in range(model.num_layers)]


def period(values: object, marked: object, default: int) -> int:
    """After how many layers the first `marked` one comes, if `values` lists them."""
    return [*values, marked].index(marked) + 1 if isinstance(values, list) else default


SCALING = scaling("llama3", "linear", "yarn")
