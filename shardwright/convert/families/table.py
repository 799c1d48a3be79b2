"""The types that a model family's table is made of, and the parts of tables that several families share.

This module does not import torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwright.conf.model_schema import OPTIONS_BY_SCALING, ModelConfig
from shardwright.models.spec import model_spec

if TYPE_CHECKING:
    from shardwright.convert.tensors import LazyTensor

Json = dict[str, Any]
Tensors = dict[str, "LazyTensor"]

# These are the values in config.json's `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"


class OptionKey(NamedTuple):
    """A key of config.json whose value is that of one of our model options, such as `options.kv_lora_rank`."""

    option: str
    default: Any = None  # transformers assumes this value when the key is absent.


class ChoiceKey(NamedTuple):
    """A key of config.json with a fixed set of values. `meanings` maps a value to the model options that it sets."""

    meanings: Mapping[Any, Mapping[str, Any]]
    default: Any  # transformers assumes this value when the key is absent.


ConfigKeys = dict[str, OptionKey | ChoiceKey]


def fixed(value: Any) -> ChoiceKey:
    """Describe a key of config.json for which only `value` is supported."""
    return ChoiceKey({value: {}}, value)


@dataclass(frozen=True)
class Link:
    """Maps one of our tensors, or a module's weight and bias, to the family's names for its parts.

    In a name, `{n}` stands for the layer number and `{e}` for the expert number. The parts are the logical matrices
    that our tensor declares: the queries, keys and values in `qkv`, and the value and the gate in a gated `fc1`.
    If a name is repeated, that tensor holds the parts one after another. A single name holds the rows in our order.
    """

    ours: str
    theirs: str  # This has one or more names, separated by spaces.
    transposed: bool = False
    reshape: Callable[..., tuple[int, ...]] | None = (
        None  # It maps the sizes of the family's tensor to those in its files.
    )


@dataclass(frozen=True)
class Family:
    """One architecture of another library. The same table serves both import and export."""

    name: str
    """The `model_type` in config.json."""
    architecture: str
    """The name of the model's class."""
    prefix: str
    """The start of all tensor names but the output layer's. A model that was saved without its head lacks it."""
    keys: Mapping[str, OptionKey | ChoiceKey]
    """How the keys of config.json map to our model options."""
    links: tuple[Link, ...]
    """How our tensors map to the family's."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The model options that all models of the family have."""
    linear_layer: Mapping[str, Any] | None = None
    """In a family with linear attention, the entry of `model.layer_pattern` for those layers. See hybrid.py."""
    requires: tuple[str, ...] = ()
    """The model options that every model of the family must set."""
    buffers: str = r".*\.rotary_emb\.inv_freq"
    """A pattern for the names of the tensors that an import ignores."""
    heads_divide_hidden: bool = False
    """True if the number of attention heads must divide the hidden size."""
    reading: Callable[[Json], Json] = dict
    """Rewrites config.json into a form that `keys` can read."""
    writing: Callable[[Json, ModelConfig], Json] = lambda config, model: config
    """Rewrites the values of `keys` into config.json. It is the inverse of `reading`."""
    respelling: Callable[[Tensors, ModelConfig], Tensors] = lambda tensors, model: tensors
    """Rewrites the tensors of files that have another spelling than the one that an export writes."""
    packing: Callable[[Tensors, ModelConfig], Tensors] = lambda tensors, model: tensors
    """Turns the tensors that `links` names into those that the family's files hold."""
    unpacking: Callable[[Tensors, ModelConfig], Tensors] = lambda tensors, model: tensors
    """Turns the tensors of the family's files into those that `links` names."""


def layer_links(
    their_prefix: str,
    names: Mapping[str, str],
    transposed: bool = False,
    reshape: Callable[..., tuple[int, ...]] | None = None,
) -> tuple[Link, ...]:
    """Build the links of a decoder layer from `names`, which maps our names within the layer to the family's."""
    links = []
    for our_name, their_names in names.items():
        prefixed = " ".join(their_prefix + name for name in their_names.split())
        links.append(Link("decoder.layers.{n}." + our_name, prefixed, transposed, reshape))
    return tuple(links)


def _activation_meanings(usual_tanh_gelu: str, **our_names: str) -> dict[str, dict[str, Any]]:
    """Map transformers' names of activations to our options.

    An export takes the first name that fits, so `usual_tanh_gelu` precedes the other names of GELU's tanh form.
    """
    meanings = {name: {"activation": our_name, "openai_gelu": False} for name, our_name in our_names.items()}
    for name in (usual_tanh_gelu, "gelu_new", "gelu_pytorch_tanh", "gelu_fast"):
        meanings[name] = {"activation": our_names["gelu"], "openai_gelu": True}
    return meanings


def rope_scaling_keys(*scaling_types: str) -> ConfigKeys:
    """Build the keys of these types of RoPE scaling. config.json nests them, and `hf_config.py` flattens them."""
    meanings: dict[str, Json] = {"default": {"rotary_scaling_factor": None}}
    meanings |= {scaling_type: {"rotary_scaling_type": scaling_type} for scaling_type in scaling_types}
    keys: ConfigKeys = {
        "rope_scaling.rope_type": ChoiceKey(meanings, "default"),
        "rope_scaling.factor": OptionKey("rotary_scaling_factor"),
    }
    for scaling_type in scaling_types:
        for option in OPTIONS_BY_SCALING[scaling_type]:
            keys[f"rope_scaling.{rope_scaling_key(option)}"] = OptionKey(option, getattr(ModelConfig, option))
    return keys


def rope_scaling_key(option: str) -> str:
    """Return the key within config.json's `rope_scaling` that holds one of our options."""
    return option.removeprefix("rotary_").replace("max_positions", "max_position_embeddings")


def layer_types(model: ModelConfig) -> list[str]:
    """Return the model's `layer_types` for config.json."""
    return [SLIDING if layer.model.sliding_window else FULL for layer in model_spec(model).layers]


def layer_period(per_layer: object, marker: object, default: int) -> int:
    """Count the layers up to and including the first whose entry in `per_layer` is `marker`.

    The result exceeds the number of layers if none has that entry, and is `default` if `per_layer` is not a list.
    """
    if not isinstance(per_layer, list):
        return default
    return [*per_layer, marker].index(marker) + 1


GATED_ACTIVATIONS = _activation_meanings(
    "gelu_pytorch_tanh", silu="swiglu", swish="swiglu", gelu="geglu", relu="reglu", sigmoid="glu"
)
SILU_ONLY = ChoiceKey({"silu": GATED_ACTIVATIONS["silu"]}, "silu")
PLAIN_ACTIVATIONS = _activation_meanings("gelu_new", gelu="gelu", quick_gelu="approx-gelu", relu2="squared-relu")
COMMON_KEYS = {
    "vocab_size": OptionKey("vocab_size"),
    "hidden_size": OptionKey("hidden_size"),
    "intermediate_size": OptionKey("ffn_hidden_size"),
    "num_hidden_layers": OptionKey("num_layers"),
    "num_attention_heads": OptionKey("num_attention_heads"),
    "tie_word_embeddings": OptionKey("share_embeddings_and_output_weights", False),
    "attention_dropout": OptionKey("attention_dropout", 0.0),
}
ROPE_SCALING_KEYS = rope_scaling_keys("llama3", "linear", "yarn")
