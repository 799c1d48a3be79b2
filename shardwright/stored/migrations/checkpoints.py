"""What the description of a checkpoint of format version 1 leaves unsaid."""

from typing import Any

from shardwright.data.blend import Blend
from shardwright.data.rules import PRESENT_RULES, DataRules
from shardwright.stored.migrations.corpora import FIRST_RULES
from shardwright.stored.migrations.secrets import without_stored_secrets


def upgrade_description(stored: dict[str, Any]) -> dict[str, Any]:
    """Translate a checkpoint.json to the present format. `runs.with_sources` finds the blend that version 1 lacks."""
    defaults: dict[str, Any] = {"has_optimizer": True, "family": None, "blend": None, "validation": [], "extras": {}}
    return defaults | without_stored_secrets(stored)


def rules_of_checkpoint(blend: Blend | None) -> DataRules:
    """Return the rules of the release that wrote a trained checkpoint. Only version 1 stored no blend."""
    return PRESENT_RULES if blend else FIRST_RULES
