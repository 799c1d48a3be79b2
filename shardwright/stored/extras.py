"""What a model inherits from the models that it was trained from, beside weights and tokenizer."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Extras:
    """The lineage, generation settings and chat templates that a checkpoint passes on to its exports."""

    base_model: str | None = None  # The lineage starts with this Hugging Face model.
    context: int = 0  # This is the longest context that a model of the lineage was made for.
    ids: dict[str, Any] = field(default_factory=dict)  # These are the ids of special tokens, from config.json.
    generation: dict[str, Any] = field(default_factory=dict)  # These are the settings of generation_config.json.
    tokenizer: dict[str, Any] = field(default_factory=dict)  # These are the settings of tokenizer_config.json.
    # These are the chat templates that have files of their own, by name.
    templates: dict[str, str] = field(default_factory=dict)
    revision: str | None = None  # This is the commit of `base_model` on Hugging Face.
    # These are the histories of the models that gave this one its weights.
    parents: list[dict[str, Any]] = field(default_factory=list)
    is_average: bool = False  # An average has several parents. A trained model has at most one.
