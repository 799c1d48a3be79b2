"""Hugging Face models that have a vision tower beside their text model. This module does not import torch.

An import takes the text model alone. An export can put the rest back, unchanged, from the original.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from shardwright.convert.families.table import Json

T = TypeVar("T")
# This maps the `model_type` of a model with a tower to that of its text model.
TEXT_MODEL_TYPES = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
# These keys describe the text model, and may stand outside its `text_config`.
_OUTER_KEYS = ("tie_word_embeddings", "quantization_config")
_TEXT_PREFIX = re.compile(r"language_model\.model\.|model\.language_model\.")
_OUTPUT_NAME = re.compile(r"(language_model\.)?lm_head\.weight")


def has_tower(config: Json) -> bool:
    return str(config.get("model_type")) in TEXT_MODEL_TYPES


def text_config(config: Json) -> Json:
    """Return the config of the text model. That of a model without a tower is returned as it is."""
    if not has_tower(config):
        return config
    inner = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    outer = {key: config[key] for key in _OUTER_KEYS if key in config}
    return inner | outer | {"model_type": TEXT_MODEL_TYPES[config["model_type"]]}


def text_tensors(tensors: Mapping[str, T]) -> dict[str, T]:
    """Return the text model's tensors, under the names that they have without a tower."""
    return {text_name: tensor for name, tensor in tensors.items() if (text_name := _text_name(name))}


def _text_name(name: str) -> str | None:
    if prefix := _TEXT_PREFIX.match(name):
        return "model." + name[prefix.end() :]
    return "lm_head.weight" if _OUTPUT_NAME.fullmatch(name) else None


def tower_tensors(tensors: Mapping[str, T]) -> dict[str, T]:
    """Return all but the text model's tensors. Qwen's MTP layer is left out, since it suits only the original."""
    return {name: tensor for name, tensor in tensors.items() if not _text_name(name) and not name.startswith("mtp.")}


def named_as_in(original: Mapping[str, Any], text: Mapping[str, T]) -> dict[str, T]:
    """Give a text model's tensors the names that they have in the files of the `original` with a tower."""
    prefix = next(match[0] for name in original if (match := _TEXT_PREFIX.match(name)))
    output_prefix = "language_model." if prefix.startswith("language_model.") else ""
    return {
        prefix + name.removeprefix("model.") if name.startswith("model.") else output_prefix + name: tensor
        for name, tensor in text.items()
    }


def with_text_config(original: Json, text: Json) -> Json:
    """Return the config of the `original` with a tower, for another text model."""
    # Qwen divides RoPE's features among an image's axes. That changes nothing for text, so our models do not keep it.
    old_text = text_config(original)
    old_rope = old_text.get("rope_scaling") or old_text.get("rope_parameters") or {}
    by_axis = {key: value for key, value in old_rope.items() if key.startswith("mrope")}
    if by_axis:
        text = text | {"rope_scaling": (text["rope_scaling"] or {"rope_type": "default"}) | by_axis}
    inner = {key: value for key, value in text.items() if key != "architectures"}
    outer = {key: value for key, value in original.items() if key not in ("quantization_config", "dtype")}
    return outer | {"text_config": inner} | {key: text[key] for key in ("tie_word_embeddings", "torch_dtype")}
