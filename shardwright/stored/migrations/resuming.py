"""Filling in what a resume needs to know and a checkpoint of version 1 lacks. Nothing here imports torch."""

from shardwright.conf.schema import Config


def stored_device(saved: Config, current: Config) -> str:
    """Return the kind of device that a checkpoint was trained on.

    Version 1 did not store it. Such a checkpoint is taken to come from the other kind than the `current` one, so that
    it may change to this device's default precision.
    """
    if saved.run.device:
        return saved.run.device
    return "cpu" if current.run.device == "gpu" else "gpu"
