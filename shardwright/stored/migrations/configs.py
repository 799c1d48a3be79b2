"""Reading a config that an earlier release stored."""

from collections.abc import Mapping
from typing import Any

from shardwright.conf.parse import parse
from shardwright.conf.schema import Config, TrainConfig
from shardwright.stored.migrations.secrets import without_stored_secrets


def stored_config(values: Mapping[str, Any]) -> Config:
    """Parse a config that this release or an earlier one stored."""
    values = without_stored_secrets(dict(values))
    train = values.get("train", {})
    return parse(Config, {**values, "train": _upgrade_train(train) if isinstance(train, Mapping) else train})


def stored_train_config(values: Mapping[str, Any]) -> TrainConfig:
    """Parse the `train` section of such a config."""
    return parse(TrainConfig, _upgrade_train(values))


def _upgrade_train(train: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replace the CPU kernels of release 0.1.0 with PyTorch's, which changes no result beyond rounding."""
    return {**train, "kernels": "torch"} if train.get("kernels") == "avx512" else train
