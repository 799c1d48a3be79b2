"""What a model inherits from the models that it was trained from, beside weights and tokenizer."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Extras:
    """The lineage, generation settings and chat templates that a checkpoint passes on to its exports."""

    base_model: str | None = None  # the Hugging Face model at the start of the lineage
    context: int = 0  # the longest context that a model of the lineage was made for
    ids: dict[str, Any] = field(default_factory=dict)  # the ids of special tokens, from config.json
    generation: dict[str, Any] = field(default_factory=dict)  # the settings of generation_config.json
    tokenizer: dict[str, Any] = field(default_factory=dict)  # the settings of tokenizer_config.json
    templates: dict[str, str] = field(default_factory=dict)  # chat templates that have files of their own, by name
    revision: str | None = None  # the commit of `base_model` on Hugging Face
    parents: list[dict[str, Any]] = field(default_factory=list)  # the histories of the models that gave it its weights
    is_average: bool = False  # An average has several parents. A trained model has at most one.
