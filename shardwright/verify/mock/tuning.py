"""Keeping Triton's own autotuner, which libraries such as fla use, from timing kernels that do nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from triton.runtime.autotuner import Autotuner


@contextmanager
def without_triton_tuning() -> Iterator[None]:
    """Have every tuned kernel take the first of its valid configurations, so that only that one is compiled."""
    prune_configs = Autotuner.prune_configs

    def first_config(tuner: Any, arguments: dict[str, Any]) -> list[Any]:
        return prune_configs(tuner, arguments)[:1]

    with (
        patch.object(Autotuner, "prune_configs", first_config),
        patch.object(Autotuner, "_bench", lambda *_, **__: [0.0, 0.0, 0.0]),
    ):
        yield
