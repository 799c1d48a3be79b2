"""Rules for the launcher and the logger."""

from collections.abc import Iterator
from dataclasses import fields

from shardwright.conf.advice import without_effect
from shardwright.conf.launch_schema import seconds_of
from shardwright.conf.schema import Config
from shardwright.errors import UserError

_EARLY = 60  # Slurm may send its warning this many seconds before it was asked to


def refuse_remote_folders(config: Config) -> None:
    """Refuse a URL for a folder that a run writes, before it is taken for a local path that begins with `s3:`."""
    for key, folder in {"run.dir": config.run.dir, "data.cache_dir": config.data.cache_dir}.items():
        if folder and "://" in folder:
            raise UserError(
                f"{key}={folder} is a URL, and a run writes only to a file system. Give a folder on disk, and upload "
                "it afterwards."
            )


def launch_problems(config: Config) -> Iterator[str]:
    launcher, logger, margin = config.launcher, config.logger, config.run.stop_margin
    if logger.kind != "wandb":
        for option in fields(logger)[1:]:
            yield from without_effect(logger, f"logger.{option.name}", f"logger={logger.kind}")
    if launcher.kind == "local":
        for option in fields(launcher)[1:]:
            yield from without_effect(launcher, f"launcher.{option.name}", "launcher=local (add launcher=slurm)")
        return
    if launcher.container is None:
        yield from without_effect(launcher, "launcher.mounts", "no launcher.container")
    if launcher.time and seconds_of(launcher.time) <= margin + _EARLY:
        yield (
            f"launcher.time={launcher.time} leaves no time to train: a job stops run.stop_margin={margin} seconds "
            f"before its end, and up to {_EARLY} earlier. Raise the one or lower the other"
        )
