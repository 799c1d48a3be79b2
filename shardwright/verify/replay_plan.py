"""Which checkpoints, settings and recorded rows a replay needs. The run folder is only read."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from shardwright.conf.identity import ROUNDING, changes, other_rounding
from shardwright.conf.parse import flatten, parse
from shardwright.conf.schema import Config
from shardwright.convert.find import find_weights
from shardwright.errors import UserError
from shardwright.launch.environment import started_ranks
from shardwright.launch.machine import check_kernels, count_gpus, fit_to_machine, order_kernels
from shardwright.launch.start import plan_stage
from shardwright.progress import say
from shardwright.registry import require_plugins
from shardwright.stored.checkpoint import Checkpoint, list_checkpoints, open_checkpoint
from shardwright.stored.metrics import read_metrics
from shardwright.stored.migrations.configs import stored_config
from shardwright.stored.stretches import read_stretches
from shardwright.training.run_folder import CONFIG
from shardwright.training.start import Start

Row = dict[str, Any]

SETTABLE = (
    *ROUNDING,
    *(f"parallel.{key}" for key in ("data", "pipeline", "virtual_pipeline", "shard", "shard_size")),
    *(f"data.{key}" for key in ("path", "val_path", "cache_dir")),
    "retrieval.path",
)


class Leg(NamedTuple):
    """Steps that one model does, from one checkpoint."""

    start: Start
    rows: list[Row]  # the record of each
    reasons: list[str]  # why their bits may differ, as far as configs tell
    computed_with: list[dict[str, str]]  # by each start of the run that did some of them
    is_coarse: bool  # whether the run or the replay has fewer bits than fp32


class _Stretch(NamedTuple):
    first_step: int
    config: Config
    sources: list[str]  # their identities
    blend_start: int | None


def plan_replay(run: Path, steps: range, settings: Mapping[str, Any], plugins: list[str] | None) -> list[Leg]:
    """There are several legs where the run's settings changed, as between stages. Only `plugins` are imported."""
    stretches, rows = _stretches(run), {row["step"]: row for row in read_metrics(run) if row["step"]}
    if not rows or steps[0] not in rows or steps[-1] not in rows:
        recorded = f"steps {min(rows)} to {max(rows)}" if rows else "no step"
        raise UserError(f"{run} has recorded {recorded}, so --steps {steps[0]}-{steps[-1]} cannot be compared.")
    saved = {open_checkpoint(path).counters.step: path for path in list_checkpoints(run)}
    turns = [
        new.first_step
        for old, new in pairwise(stretches)
        if old[2:] != new[2:] or changes(old.config, new.config).keys() - {"train.steps", "train.skip_steps"}
    ]
    firsts, legs = [steps[0], *(turn for turn in turns if steps[0] < turn <= steps[-1])], []
    for first, stop in zip(firsts, [*firsts[1:], steps.stop], strict=True):
        done = max((step for step in saved if step < first), default=stretches[0].first_step - 1)
        if lost := [turn for turn in turns if done + 1 < turn <= first]:
            later = [step + 1 for step in saved if step >= first]
            raise UserError(
                f"{run} changed its settings at step {lost[-1]}, and no longer has the checkpoint before that."
                + f" Steps from {min(later, default=0)} on can be replayed." * bool(later)
            )
        begun = max(number for number, each in enumerate(stretches) if each.first_step <= done + 1)
        own = [each for each in stretches[begun:] if each.first_step < stop]
        config = _here(own[0].config, run, settings, plugins)
        settings = {**settings, **flatten(asdict(config.parallel), "parallel.")}  # all legs run on the same ranks
        checkpoint = open_checkpoint(saved[done]) if done in saved else _origin(run, config)
        start = plan_stage(config, checkpoint, done in saved, say)
        if [each.identity for each in start.blend.sources] != own[0].sources:
            raise UserError(f"data.path no longer has the text that {run} trained on. Say where it is with data.path=.")
        reasons = [*dict.fromkeys(reason for each in own for reason in _reasons(each.config, config))]
        machines = [rows.get(each.first_step, {}).get("computed_with", {}) for each in own]
        is_coarse = {config.train.precision, *(each.config.train.precision for each in own)} != {"fp32"}
        legs.append(Leg(start, [rows[step] for step in range(done + 1, stop)], reasons, machines, is_coarse))
    return legs


def _origin(run: Path, config: Config) -> Checkpoint | None:
    """The very checkpoint that it began from. `init_from` and `resume_from` may name a run that has gone on since."""
    if not (config.init_from or config.resume_from):
        return None
    path = read_stretches(run)[0].get("checkpoint")
    if path is None or not Path(path).exists():
        raise UserError(
            f"{run} began from {path or 'a checkpoint that it has not recorded'}, which is not at hand. Replay steps "
            "that come after one of its own checkpoints."
        )
    return find_weights(path) if config.init_from else open_checkpoint(Path(path))


def _stretches(run: Path) -> list[_Stretch]:
    if not (recorded := read_stretches(run)):
        raise UserError(f"{run} is not a run folder. Give one such as runs/tiny.")
    latest = yaml.safe_load((run / CONFIG).read_bytes())  # all that an older release has kept
    return [
        _Stretch(
            each["first_step"],
            stored_config(each.get("config") or latest | {"train": each["train"]}),
            [source["identity"] for source in each["sources"]],
            each.get("blend_start"),
        )
        for each in recorded
    ]


def _here(config: Config, run: Path, settings: Mapping[str, Any], plugins: list[str] | None) -> Config:
    """As it runs on the ranks at hand. Each step takes its rate from the record, so it needs no stages."""
    require_plugins(config, run, with_recipe=True)
    gpus, values = count_gpus(), dict[str, Any](asdict(config), stages=None, plugins=plugins)
    ours: Row = {"parallel.data": None, "parallel.shard_size": None, "train.stop_at": None, "train.profile": None}
    ours |= {"run.dir": str(run), "run.allow_changes": True}
    if config.run.device != ("gpu" if gpus else "cpu"):
        ours |= {"train.compile": None, "train.kernels": "torch"}
    for key, value in {**ours, **settings}.items():
        section, _, name = key.partition(".")
        values[section][name] = value
    config = parse(Config, values)
    order_kernels(config)
    check_kernels(config, gpus > 0)
    return fit_to_machine(config, gpus, started_ranks())


def _reasons(then: Config, now: Config) -> list[str]:
    return other_rounding(then, now) if then.train.deterministic else ["it was trained without train.deterministic"]
