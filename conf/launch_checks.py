"""Checks of the `launcher` and `logger` sections, and of the folders that a run writes."""

from collections.abc import Iterator
from dataclasses import fields

from shardwright.conf.advice import without_effect
from shardwright.conf.launch_schema import LauncherConfig, LoggerConfig, seconds_of
from shardwright.conf.parse import number_range
from shardwright.conf.schema import Config
from shardwright.errors import UserError
from shardwright.urls import is_url

_EARLY_SIGNAL_SECONDS = 60  # Slurm may send its warning this much earlier than it was asked to.
_ONLY_FOR_SLURM = ("time", "account", "partition", "mounts", "setup", "sbatch_options", "srun_options")
_ONLY_FOR_KUBERNETES = ("namespace", "secret", "service_account")


def refuse_remote_cache(config: Config) -> None:
    """Refuse a URL for the cache, before it is taken for a local path that begins with `s3:`."""
    if is_url(config.data.cache_dir or ""):
        raise UserError(
            f"data.cache_dir={config.data.cache_dir} is a URL, and the cache is on each host's disk. To share prepared "
            "text, give a URL to `shardwright prepare --out`."
        )


def launch_problems(config: Config) -> Iterator[str]:
    """Yield the launcher and logger options that would have no effect, and a time limit that is too short."""
    launcher = config.launcher
    logger = config.logger
    margin = config.run.stop_margin
    if logger.kind != "wandb":
        yield from _options_without_effect(logger, "logger", f"logger={logger.kind}")
    is_in_a_bucket = is_url(config.run.dir or "")
    if not is_in_a_bucket:
        yield from without_effect(config.run, "run.lease_seconds", "a run.dir on disk")
    if launcher.kind == "local":
        yield from _options_without_effect(launcher, "launcher", "launcher=local (add launcher=slurm)")
        return
    for name in _ONLY_FOR_KUBERNETES if launcher.kind == "slurm" else _ONLY_FOR_SLURM:
        yield from without_effect(launcher, f"launcher.{name}", f"launcher={launcher.kind}")
    if launcher.kind == "kubernetes":
        yield from _kubernetes_problems(launcher, is_in_a_bucket)
        return
    if is_in_a_bucket:
        yield "launcher=slurm keeps its script and its log in run.dir, so that must be a folder that all nodes share"
    if launcher.container is None:
        yield from without_effect(launcher, "launcher.mounts", "no launcher.container")
    if launcher.time and seconds_of(launcher.time) <= margin + _EARLY_SIGNAL_SECONDS:
        yield (
            f"launcher.time={launcher.time} leaves no time to train: a job stops run.stop_margin={margin} seconds "
            f"before its end, and up to {_EARLY_SIGNAL_SECONDS} earlier. Raise the one or lower the other"
        )


def _kubernetes_problems(launcher: LauncherConfig, is_in_a_bucket: bool) -> Iterator[str]:
    if not is_in_a_bucket:
        yield "a pod's disk is lost with it, so launcher=kubernetes needs a URL, as in run.dir=s3://BUCKET/NAME"
    if launcher.container is None:
        yield "launcher=kubernetes needs launcher.container=IMAGE, which you can build from the Dockerfile"
    if len(number_range(launcher.nodes)) > 1:
        yield f"a Kubernetes Job has a fixed number of pods, and not launcher.nodes={launcher.nodes}; give one number"


def _options_without_effect(section: LauncherConfig | LoggerConfig, name: str, cause: str) -> Iterator[str]:
    for option in fields(section):
        if option.name != "kind":
            yield from without_effect(section, f"{name}.{option.name}", cause)
