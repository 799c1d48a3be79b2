"""Removing the passwords and signatures of URLs that earlier releases stored in a run's files."""

import re
from typing import Any

from shardwright.urls import set_secrets_aside


def without_stored_secrets(stored: Any) -> Any:
    """Return parsed JSON or YAML without secrets in its paths and source names. The secrets still serve requests."""
    return set_secrets_aside(_without_logins_in_names(stored), is_stored=True)


def upgrade_metrics_row(row: dict[str, Any]) -> dict[str, Any]:
    """Remove passwords from the names of a row's metrics, some of which include the name of a source."""
    return {_without_login(name): value for name, value in row.items()}


def _without_logins_in_names(stored: Any) -> Any:
    if isinstance(stored, list):
        return [_without_logins_in_names(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if "name" in stored and "://" in str(stored.get("location")):
        stored = stored | {"name": _without_login(stored["name"])}
    return {key: _without_logins_in_names(value) for key, value in stored.items()}


def _without_login(name: str) -> str:
    """Remove `user:password@`. Earlier releases named a source by the end of its URL, which may reach back to that."""
    return re.sub(r"[^/:]*:[^/]*@", "", name) if "@" in name else name
