"""Which checkpoints, settings and recorded rows a replay needs. The run folder is only read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any, NamedTuple

import yaml

from shardwright.conf.identity import ROUNDING, changes, rounding_changes
from shardwright.conf.parse import flatten, parse
from shardwright.conf.schema import Config
from shardwright.convert.find import find_weights
from shardwright.data.storage import absolute
from shardwright.data.tokenizer import has_tokenizer
from shardwright.errors import UserError
from shardwright.launch.environment import started_ranks
from shardwright.launch.machine import check_kernels, count_gpus, fit_to_machine, set_cuda_max_connections
from shardwright.launch.run import plan_stage
from shardwright.progress import say
from shardwright.registry import require_plugins
from shardwright.store.url_path import AnyPath, path_of
from shardwright.stored.checkpoint import Checkpoint, list_checkpoints, open_checkpoint
from shardwright.stored.metrics import read_metrics
from shardwright.stored.migrations.configs import stored_config
from shardwright.stored.stretches import read_stretches
from shardwright.training.run_folder import CONFIG
from shardwright.training.start import Start

MetricsRow = dict[str, Any]

# The command line may set these keys: the layout, the ways of computing, and where the data lies.
SETTABLE = (
    *ROUNDING,
    *(f"parallel.{key}" for key in ("data", "pipeline", "virtual_pipeline", "shard", "shard_size")),
    *(f"data.{key}" for key in ("path", "val_path", "cache_dir")),
    "retrieval.path",
)


class ReplaySection(NamedTuple):
    """Consecutive steps that one model replays, from one checkpoint."""

    start: Start
    rows: list[MetricsRow]  # Each step has one row.
    inexact_reasons: list[str]  # These say why the bits may differ, as far as the configs tell.
    # These name the device and libraries of each start of the run that did some of the steps.
    environments: list[dict[str, str]]
    is_low_precision: bool  # This is true if the run or the replay has fewer bits than fp32.


class _Stretch(NamedTuple):
    """The settings with which a run was started or resumed at `first_step`."""

    first_step: int
    config: Config
    sources: list[str]  # These are the identities of the data sources.
    blend_start: int | None

    def trains_like(self, earlier: "_Stretch") -> bool:
        """Tell whether a model that has the settings of `earlier` can go on through this stretch."""
        has_same_data = self.sources == earlier.sources and self.blend_start == earlier.blend_start
        return has_same_data and changes(earlier.config, self.config).keys() <= {"train.steps", "train.skip_steps"}


def plan_replay(
    run: AnyPath, steps: range, settings: Mapping[str, Any], plugins: list[str] | None
) -> list[ReplaySection]:
    """Plan the replay of `steps`, with a new section wherever the run's settings changed, as between its stages.

    `settings` has the user's overrides by key. Only `plugins` are imported, and never those that the run names.
    """
    stretches = _stretches(run)
    rows = {row["step"]: row for row in read_metrics(run) if row["step"]}
    if not rows or steps[0] not in rows or steps[-1] not in rows:
        recorded = f"steps {min(rows)} to {max(rows)}" if rows else "no step"
        raise UserError(f"{run} has recorded {recorded}, so --steps {steps[0]}-{steps[-1]} cannot be compared.")
    saved = {open_checkpoint(path).counters.step: path for path in list_checkpoints(run)}
    change_steps = [later.first_step for earlier, later in pairwise(stretches) if not later.trains_like(earlier)]
    boundaries = [steps.start, *(step for step in change_steps if steps.start < step < steps.stop), steps.stop]

    sections = []
    for first, stop in pairwise(boundaries):
        # The section goes on from the last checkpoint before its first step, or else from the run's beginning.
        done = max((step for step in saved if step < first), default=stretches[0].first_step - 1)
        _refuse_change_without_checkpoint(run, change_steps, saved, done, first)
        begun = max(number for number, stretch in enumerate(stretches) if stretch.first_step <= done + 1)
        covered = [stretch for stretch in stretches[begun:] if stretch.first_step < stop]

        config = _config_for_this_machine(covered[0].config, run, settings, plugins)
        settings = {**settings, **flatten(asdict(config.parallel), "parallel.")}  # All sections use the same ranks.
        checkpoint = open_checkpoint(saved[done]) if done in saved else _origin(run, config)
        start = plan_stage(config, checkpoint, done in saved, say)
        if [source.identity for source in start.blend.sources] != covered[0].sources:
            raise UserError(f"data.path no longer has the text that {run} trained on. Say where it is with data.path=.")

        reasons = [reason for stretch in covered for reason in _inexact_reasons(stretch.config, config)]
        precisions = {config.train.precision, *(stretch.config.train.precision for stretch in covered)}
        sections.append(
            ReplaySection(
                start=start,
                rows=[rows[step] for step in range(done + 1, stop)],
                inexact_reasons=list(dict.fromkeys(reasons)),
                environments=[rows.get(stretch.first_step, {}).get("computed_with", {}) for stretch in covered],
                is_low_precision=precisions != {"fp32"},
            )
        )
    return sections


def _refuse_change_without_checkpoint(
    run: AnyPath, change_steps: Sequence[int], saved_steps: Iterable[int], done: int, first: int
) -> None:
    """Raise a `UserError` if the run's settings changed between the checkpoint of step `done` and step `first`."""
    crossed = [step for step in change_steps if done + 1 < step <= first]
    if not crossed:
        return
    message = f"{run} changed its settings at step {crossed[-1]}, and no longer has the checkpoint before that."
    later_steps = [step + 1 for step in saved_steps if step >= first]
    if later_steps:
        message += f" Steps from {min(later_steps)} on can be replayed."
    raise UserError(message)


def _origin(run: AnyPath, config: Config) -> Checkpoint | None:
    """Open the checkpoint that the run recorded as its origin. Its config may name a run that has gone on since."""
    if not (config.init_from or config.resume_from):
        return None
    path = read_stretches(run)[0].get("checkpoint")
    if path is None or not path_of(path).exists():
        raise UserError(
            f"{run} began from {path or 'a checkpoint that it has not recorded'}, which is not at hand. Replay steps "
            "that come after one of its own checkpoints."
        )
    return find_weights(path) if config.init_from else open_checkpoint(path_of(path))


def _stretches(run: AnyPath) -> list[_Stretch]:
    recorded = read_stretches(run)
    if not recorded:
        raise UserError(f"{run} is not a run folder. Give one such as runs/tiny.")
    latest = yaml.safe_load((run / CONFIG).read_bytes())  # An older release has kept only this config.
    return [
        _Stretch(
            stretch["first_step"],
            stored_config(stretch.get("config") or latest | {"train": stretch["train"]}),
            [source["identity"] for source in stretch["sources"]],
            stretch.get("blend_start"),
        )
        for stretch in recorded
    ]


def _config_for_this_machine(
    config: Config, run: AnyPath, settings: Mapping[str, Any], plugins: list[str] | None
) -> Config:
    """Fit a recorded config to the ranks at hand. It needs no stages, as each step takes its rate from the record."""
    require_plugins(config, run, with_recipe=True)
    gpus = count_gpus()
    values = dict[str, Any](asdict(config), stages=None, plugins=plugins)
    defaults: dict[str, Any] = {
        "parallel.data": None,
        "parallel.shard_size": None,
        "train.stop_at": None,
        "train.profile": None,
        "run.dir": str(run),
        "run.allow_changes": True,
    }
    if not config.data.tokenizer and has_tokenizer(str(run)):  # Training one again may give another.
        defaults["data.tokenizer"] = absolute(str(run))
    if config.run.device != ("gpu" if gpus else "cpu"):
        defaults |= {"train.compile": None, "train.kernels": "torch"}
    for key, value in {**defaults, **settings}.items():
        section, _, name = key.partition(".")
        values[section][name] = value
    config = parse(Config, values)
    set_cuda_max_connections(config)
    check_kernels(config, gpus > 0)
    return fit_to_machine(config, gpus, started_ranks())


def _inexact_reasons(recorded: Config, replayed: Config) -> list[str]:
    if not recorded.train.deterministic:
        return ["it was trained without train.deterministic"]
    return rounding_changes(recorded, replayed)
