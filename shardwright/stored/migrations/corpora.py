"""How format version 1 read its sources, and what its corpora and unfinished preparations leave unsaid."""

from collections.abc import Iterable
from typing import Any

from shardwright.data.rules import PRESENT_RULES, DataRules

FIRST_RULES = DataRules(
    number=1,
    skips_non_data_files=False,
    refuses_lfs_pointers=False,
    splits_files=False,
    repairs_document_index=False,
    frames_documents=False,
    holds_out_by_tokens=False,
    shuffles_in_pools=False,
)
UNSTATED_RULES_NUMBER = FIRST_RULES.number  # Version 1 did not store its number.


def rules_numbered(number: int) -> DataRules:
    """Return the rules that a stored file names by `number`."""
    return FIRST_RULES if number == FIRST_RULES.number else PRESENT_RULES


def oldest_rules(numbers: Iterable[int]) -> DataRules:
    """Return the oldest of the rules with these numbers."""
    return rules_numbered(min(numbers))


def stated_rules(rules: DataRules) -> dict[str, int]:
    """Return the JSON field that names `rules` in a digest. Version 1 had none, and its digests must not change."""
    return {} if rules == FIRST_RULES else {"rules": rules.number}


def upgrade_source(stored: dict[str, Any]) -> dict[str, Any]:
    """Translate the JSON of a `Source` to the present format."""
    return {"rules": UNSTATED_RULES_NUMBER} | stored


def upgrade_agreement(stored: dict[str, Any]) -> dict[str, Any]:
    """Translate the agreement.json of a preparation to the present format. Versions 1 and 2 excluded no text.

    Version 1 had no separator either.
    """
    return {"separator": None, "excluded": None, "rules": UNSTATED_RULES_NUMBER} | stored


def upgrade_shard(stored: dict[str, Any]) -> dict[str, Any]:
    """Translate the JSON of a `Shard` to the present format. Version 1 had no checksums of pages."""
    return {"page_bytes": 0} | stored


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Translate a corpus's manifest to the present format. Version 1 wrote no start tokens."""
    return stored | {
        "tokenizer": {"start_ids": []} | stored["tokenizer"],
        "shards": [upgrade_shard(shard) for shard in stored["shards"]],
    }
