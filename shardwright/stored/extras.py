"""What a model takes from those that it was trained from, beside weights and tokenizer, for its releases."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Extras:
    base_model: str | None = None  # the Hugging Face model at the start of that line
    context: int = 0  # the longest that one of them was made for
    ids: dict[str, Any] = field(default_factory=dict)  # of special tokens, in config.json
    generation: dict[str, Any] = field(default_factory=dict)  # of generation_config.json
    tokenizer: dict[str, Any] = field(default_factory=dict)  # of tokenizer_config.json
    templates: dict[str, str] = field(default_factory=dict)  # chat templates that have files of their own, by name
    revision: str | None = None  # the commit of `base_model` on Hugging Face
    parents: list[dict[str, Any]] = field(default_factory=list)  # the histories of the models that gave it its weights
    is_average: bool = False  # of its parents. Otherwise it has at most one, from which it was trained
