"""A run's data.json, which records what its steps read. A stretch is the steps from one start of the run on."""

import json
from typing import Any

from shardwright.store.url_path import AnyPath
from shardwright.stored.migrations.secrets import without_stored_secrets

DATA = "data.json"


def read_stretches(run: AnyPath) -> list[dict[str, Any]]:
    """Return an entry for each start of the run, with all that decides the batches of its steps."""
    stretches = json.loads((run / DATA).read_bytes()) if (run / DATA).exists() else []
    return without_stored_secrets(stretches)
