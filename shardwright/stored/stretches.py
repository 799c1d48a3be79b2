"""A run's record of what its steps read."""

import json
from pathlib import Path
from typing import Any

from shardwright.urls import set_secrets_aside

DATA = "data.json"


def read_stretches(run: Path) -> list[dict[str, Any]]:
    """An entry for each start of the run, with all that decides the batches of its steps."""
    stretches = json.loads((run / DATA).read_bytes()) if (run / DATA).exists() else []
    return set_secrets_aside(stretches, is_stored=True)
