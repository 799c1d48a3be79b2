"""Reading a config that an earlier release stored."""

from collections.abc import Mapping
from typing import Any

from shardwright.conf.parse import parse
from shardwright.conf.schema import Config, TrainConfig
from shardwright.urls import set_secrets_aside


def stored_config(values: Mapping[str, Any]) -> Config:
    values = set_secrets_aside(dict(values), is_stored=True)
    train = values.get("train", {})
    return parse(Config, {**values, "train": _upgraded(train) if isinstance(train, Mapping) else train})


def stored_train_config(values: Mapping[str, Any]) -> TrainConfig:
    return parse(TrainConfig, _upgraded(values))


def _upgraded(train: Mapping[str, Any]) -> Mapping[str, Any]:
    """Release 0.1.0 had CPU kernels, which changed no result beyond rounding."""
    return {**train, "kernels": "torch"} if train.get("kernels") == "avx512" else train
