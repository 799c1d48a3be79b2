"""A run's length, and its stages: from the `stages` of a config to one plain config for each.

A run without `stages` is a run of one stage. `stages_of` spells that one out, so that other code sees one kind of run.
"""

import bisect
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from shardwright.conf.advice import spell
from shardwright.conf.model_schema import SCALING_OPTIONS
from shardwright.conf.parse import flatten, parse
from shardwright.conf.schema import Config, OptimConfig, StageLength, TrainConfig
from shardwright.errors import UserError, refuse

Stage = dict[str, Any]

# What a stage may change. All but `optim` holds until another stage changes it; `optim` begins a new schedule.
KEYS = {
    "data": ("path", "weights"),
    "train": ("seq_length", "global_batch_size", "micro_batch_size"),
    "model": ("rotary_base", "local_rotary_base", "rotary_scaling_factor", *SCALING_OPTIONS),
    "optim": ("lr", "schedule", "warmup_steps", "min_lr_ratio", "decay_fraction", "decay_steps"),
}
_RAMP = ("ramp_batch_size", "ramp_steps")
_LENGTH = ("name", "steps", "tokens", "schedule_steps")
# What `stages_of` spells out. The micro-batch size is not among it, since it belongs to the layout.
_SPELLED = KEYS | {"train": ("seq_length", "global_batch_size", *_RAMP)}
STAGED_KEYS = {"train.steps", *(f"{section}.{key}" for section, keys in _SPELLED.items() for key in keys)}
_MOST_TOKENS = 10**18  # which still fits a 64-bit position


class Workload(NamedTuple):
    """The stages whose steps compute alike, named for the first. A run without stages is one, with an empty name."""

    name: str
    steps: int
    config: Config  # without stages


def with_length(config: Config) -> Config:
    """With the `train.steps` that follow from its stages or from `train.tokens`."""
    train = config.train
    if config.stages and train.tokens:
        raise UserError("train.tokens has no effect on a run with stages, which each have a length; set it to null")
    if config.stages:
        steps = stage_ends(in_stages(config)[0])[-1]
    else:
        steps = _steps_of(train.steps, train.tokens, train, "train.")
    return replace(config, train=replace(train, steps=steps))


def _steps_of(steps: int, tokens: int | None, train: TrainConfig, prefix: str = "") -> int:
    """Return the fewest steps that have so many `tokens`, or without those `steps`."""
    if (tokens or steps * train.global_batch_size * train.seq_length) > _MOST_TOKENS:
        length = f"tokens={tokens:.3g}" if tokens else f"steps={steps:.3g}"
        raise UserError(f"{prefix}{length} is more than the {_MOST_TOKENS:.0e} tokens that a run can count; lower it")
    if tokens is None:
        return steps
    samples = math.ceil(tokens / train.seq_length)
    return bisect.bisect_left(range(samples + 1), samples, key=train.samples_through)


def in_stages(config: Config) -> list[Config]:
    """The config that holds in each stage. Their `stages` spell out every value, as a checkpoint keeps them."""
    if not config.stages:
        return [config]
    configs, spelled, problems = [], [], []
    for number, stage in enumerate(config.stages):
        try:
            config, values = _stage(config, stage, is_first=not number)
        except UserError as error:
            problems += [f"{name_of(stage, number)}: {problem}" for problem in error.problems]
        else:
            configs.append(config)
            spelled.append(values)
    refuse("the stages are not valid", problems)
    return [replace(each, stages=spelled) for each in configs]


def stages_of(config: Config) -> list[Stage]:
    """Return every value of each stage, for a config from `in_stages` or from a checkpoint."""
    if config.stages:
        return config.stages
    steps = config.train.steps
    return [{"name": None, "steps": steps, **_spelled(config, *_SPELLED), "schedule_steps": steps}]


def _spelled(config: Config, *sections: str) -> Stage:
    return {name: {key: getattr(getattr(config, name), key) for key in _SPELLED[name]} for name in sections}


def workloads(config: Config) -> list[Workload]:
    """All that a layout must run: stages that differ only in their data or learning rate count as one."""
    if not config.stages:
        return [Workload("", config.train.steps, config)]
    found: dict[str, Workload] = {}
    for number, each in enumerate(in_stages(config)):
        stage = (each.stages or [])[number]
        key = repr([getattr(getattr(each, section), name) for section in ("train", "model") for name in KEYS[section]])
        first = found.get(key, Workload(name_of(stage, number), 0, replace(each, stages=None)))
        found[key] = first._replace(steps=first.steps + stage["steps"])
    return list(found.values())


def longest_sequence(config: Config) -> int:
    return max(each.config.train.seq_length for each in workloads(config))


def _stage(before: Config, stage: Stage, is_first: bool) -> tuple[Config, Stage]:
    refuse("", list(_key_problems(stage, is_first)))
    length = parse(StageLength, {key: stage[key] for key in _LENGTH if key in stage})
    own = {section: stage.get(section, {}) for section in ("data", "train", "model")}
    own["data"] = {"weights": None} | own["data"] if "path" in own["data"] else own["data"]
    own["train"] = own["train"] | dict.fromkeys(() if is_first else _RAMP)
    sections = {}
    for section, changes in own.items():
        old = getattr(before, section)
        sections[section] = parse(type(old), asdict(old) | changes, f"{section}.")
    config = replace(before, **sections)
    steps = _steps_of(length.steps or 0, length.tokens, config.train)
    spelled: Stage = {"name": length.name, "steps": steps, **_spelled(config, *sections)}
    if length.tokens:
        spelled["tokens"] = length.tokens  # by which a report groups runs
    if is_first or "optim" in stage:
        optim = config.optim if is_first else parse(OptimConfig, {"schedule": "constant"} | stage["optim"], "optim.")
        spelled["optim"] = {
            key: getattr(optim, key) for key in KEYS["optim"] if is_first or key != "lr" or key in stage["optim"]
        }
        spelled["schedule_steps"] = length.schedule_steps or steps
    return config, spelled


def _key_problems(stage: Stage, is_first: bool) -> Iterator[str]:
    if (stage.get("steps") is None) == (stage.get("tokens") is None):
        yield "give its length as either steps or tokens"
    if "schedule_steps" in stage and not is_first and "optim" not in stage:
        yield "schedule_steps has no effect without an optim section, which begins a schedule"
    for section, values in stage.items():
        if section in _LENGTH:
            continue
        if section not in KEYS or not isinstance(values, Mapping):
            yield f"{section} is none of {', '.join(_LENGTH)}, or the sections {', '.join(KEYS)}"
        elif is_first:
            yield f"the first stage has the run's own settings, so move its {section} section to the top of the file"
        else:
            allowed = ", ".join(KEYS[section])
            yield from (
                f"a stage cannot change {section}.{key}, only {allowed}" for key in values if key not in KEYS[section]
            )


def name_of(stage: Stage, number: int) -> str:
    return f"stage {number + 1}" + (f" ({stage['name']})" if stage.get("name") else "")


def stage_ends(config: Config) -> list[int]:
    """The last step of each, for a config from `in_stages`."""
    steps = [stage["steps"] for stage in config.stages or ()]
    return [sum(steps[: number + 1]) for number in range(len(steps))] or [config.train.steps]


def steps_before(config: Config, stage: int) -> int:
    """Return the step at which the stages before this one end."""
    return [0, *stage_ends(config)][stage]


def stage_of(config: Config, step: int) -> int:
    """The number, from 0, of the stage that has that step, or of the nearest."""
    ends = stage_ends(config)
    return min(bisect.bisect_left(ends, step), len(ends) - 1)


def stage_changes(saved: Config, wanted: Config, count: int) -> list[str]:
    """Describe how the first `count` stages differ. Data may move, and a name is only a label."""
    found, wanted_stages = [], stages_of(wanted)
    for number, old in enumerate(stages_of(saved)[:count]):
        before = flatten(old)
        now = flatten(wanted_stages[number]) if number < len(wanted_stages) else {}
        ignored = {"name", "tokens", "data.path"}
        if all(values.get("schedule_steps") == values.get("steps") for values in (before, now)):
            ignored.add("schedule_steps")  # which only follows the length
        for key in before | now if now else ["steps"]:
            if before.get(key) != now.get(key) and key not in ignored:
                if saved.stages or wanted.stages:
                    subject = f"in {name_of(old, number)}, {key}"
                else:
                    subject = "train.steps" if key == "steps" else key
                found.append(f"{subject} was {spell(before.get(key))} and is now {spell(now.get(key))}")
    return found
