"""Checks of the `launcher` and `logger` sections, and of the folders that a run writes."""

from collections.abc import Iterator
from dataclasses import fields

from shardwright.conf.advice import without_effect
from shardwright.conf.launch_schema import LauncherConfig, LoggerConfig, seconds_of
from shardwright.conf.schema import Config
from shardwright.errors import UserError
from shardwright.urls import is_url

_EARLY_SIGNAL_SECONDS = 60  # Slurm may send its warning this much earlier than it was asked to.


def refuse_remote_folders(config: Config) -> None:
    """Refuse a URL for a folder that a run writes, before it is taken for a local path that begins with `s3:`."""
    for key, folder in {"run.dir": config.run.dir, "data.cache_dir": config.data.cache_dir}.items():
        if folder and is_url(folder):
            raise UserError(
                f"{key}={folder} is a URL, and a run writes only to a file system. Give a folder on disk, and upload "
                "it afterwards."
            )


def launch_problems(config: Config) -> Iterator[str]:
    """Yield the launcher and logger options that would have no effect, and a time limit that is too short."""
    launcher = config.launcher
    logger = config.logger
    margin = config.run.stop_margin
    if logger.kind != "wandb":
        yield from _options_without_effect(logger, "logger", f"logger={logger.kind}")
    if launcher.kind == "local":
        yield from _options_without_effect(launcher, "launcher", "launcher=local (add launcher=slurm)")
        return
    if launcher.container is None:
        yield from without_effect(launcher, "launcher.mounts", "no launcher.container")
    if launcher.time and seconds_of(launcher.time) <= margin + _EARLY_SIGNAL_SECONDS:
        yield (
            f"launcher.time={launcher.time} leaves no time to train: a job stops run.stop_margin={margin} seconds "
            f"before its end, and up to {_EARLY_SIGNAL_SECONDS} earlier. Raise the one or lower the other"
        )


def _options_without_effect(section: LauncherConfig | LoggerConfig, name: str, cause: str) -> Iterator[str]:
    for option in fields(section):
        if option.name != "kind":
            yield from without_effect(section, f"{name}.{option.name}", cause)
