"""A run's length and its training stages. The `stages` of a config are expanded into one plain config per stage.

A run without `stages` is a run of one stage. `stages_of` spells that one out, so that other code sees one kind of run.
Stages are numbered from 0 in code, and from 1 in messages.
"""

import bisect
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from itertools import accumulate
from typing import Any, NamedTuple

from shardwright.conf.identity import describe_change
from shardwright.conf.model_schema import SCALING_OPTIONS
from shardwright.conf.parse import flatten, parse
from shardwright.conf.schema import Config, OptimConfig, StageLength, TrainConfig
from shardwright.errors import UserError, refuse

StageEntry = dict[str, Any]  # This is an entry of `Config.stages`.

# A stage may change these keys. A value holds until another stage changes it, but `optim` begins a new schedule.
_CHANGEABLE_KEYS = {
    "data": ("path", "weights"),
    "train": ("seq_length", "global_batch_size", "micro_batch_size"),
    "model": ("rotary_base", "local_rotary_base", "rotary_scaling_factor", *SCALING_OPTIONS),
    "optim": ("lr", "schedule", "warmup_steps", "min_lr_ratio", "decay_fraction", "decay_steps"),
}
_RAMP_KEYS = ("ramp_batch_size", "ramp_steps")
_LENGTH_KEYS = ("name", "steps", "tokens", "schedule_steps")
# An expanded entry records these keys. The micro-batch size is not among them, since it belongs to the layout.
_RECORDED_KEYS = _CHANGEABLE_KEYS | {"train": ("seq_length", "global_batch_size", *_RAMP_KEYS)}
STAGED_KEYS = {"train.steps", *(f"{section}.{key}" for section, keys in _RECORDED_KEYS.items() for key in keys)}
_MAX_TOKENS = 10**18  # A position among this many tokens still fits 64 bits.


class Workload(NamedTuple):
    """A group of stages whose steps do the same computation.

    It has the name of its first stage, the steps of all of them, and a config without `stages`. A run without stages
    is one workload with an empty name.
    """

    name: str
    steps: int
    config: Config


def with_length(config: Config) -> Config:
    """Return the config with the `train.steps` that follow from its stages or from `train.tokens`.

    `launch/length.py` does the part that needs files: `train.epochs`, and a batch size that has changed in mid-run.
    """
    train = config.train
    if config.stages and (train.tokens or train.epochs):
        key = "train.tokens" if train.tokens else "train.epochs"
        raise UserError(f"{key} has no effect on a run with stages, which each have a length; set it to null")
    if train.tokens and train.epochs:
        raise UserError("train.tokens and train.epochs both give the run's length; set one of them to null")
    if config.stages:
        steps = stage_ends(expand_stages(config)[0])[-1]
    else:
        steps = length_in_steps(train.steps, train.tokens, train, "train.")
    return replace(config, train=replace(train, steps=steps))


def length_in_steps(steps: int, tokens: int | None, train: TrainConfig, prefix: str = "") -> int:
    """Return the fewest steps that cover `tokens`, or `steps` if `tokens` is None."""
    if (tokens or steps * train.global_batch_size * train.seq_length) > _MAX_TOKENS:
        length = f"tokens={tokens:.3g}" if tokens else f"steps={steps:.3g}"
        raise UserError(f"{prefix}{length} is more than the {_MAX_TOKENS:.0e} tokens that a run can count; lower it")
    if tokens is None:
        return steps
    samples = math.ceil(tokens / train.seq_length)
    return bisect.bisect_left(range(samples + 1), samples, key=train.samples_through)


def expand_stages(config: Config) -> list[Config]:
    """Return the config that holds in each stage. Their `stages` spell out every value, as a checkpoint keeps them."""
    if not config.stages:
        return [config]
    stage_configs = []
    expanded_entries = []
    problems = []
    for number, entry in enumerate(config.stages):
        try:
            config, expanded = _expand_stage(config, entry, is_first=number == 0)
        except UserError as error:
            problems += [f"{describe_stage(entry, number)}: {problem}" for problem in error.problems]
        else:
            stage_configs.append(config)
            expanded_entries.append(expanded)
    refuse("the stages are not valid", problems)
    return [replace(stage_config, stages=expanded_entries) for stage_config in stage_configs]


def stages_of(config: Config) -> list[StageEntry]:
    """Return every value of each stage, for a config from `expand_stages` or from a checkpoint."""
    if config.stages:
        return config.stages
    steps = config.train.steps
    return [{"name": None, "steps": steps, **_recorded_values(config, *_RECORDED_KEYS), "schedule_steps": steps}]


def _recorded_values(config: Config, *sections: str) -> StageEntry:
    values = {}
    for name in sections:
        section = getattr(config, name)
        values[name] = {key: getattr(section, key) for key in _RECORDED_KEYS[name]}
    return values


def workloads(config: Config) -> list[Workload]:
    """Return all that a layout must run. Stages that differ only in their data or learning rate count as one."""
    if not config.stages:
        return [Workload("", config.train.steps, config)]
    by_shapes: dict[str, Workload] = {}
    for number, stage_config in enumerate(expand_stages(config)):
        entry = stages_of(stage_config)[number]
        train_values = [getattr(stage_config.train, key) for key in _CHANGEABLE_KEYS["train"]]
        model_values = [getattr(stage_config.model, key) for key in _CHANGEABLE_KEYS["model"]]
        shapes = repr(train_values + model_values)
        workload = by_shapes.get(shapes, Workload(describe_stage(entry, number), 0, replace(stage_config, stages=None)))
        by_shapes[shapes] = workload._replace(steps=workload.steps + entry["steps"])
    return list(by_shapes.values())


def longest_sequence(config: Config) -> int:
    return max(workload.config.train.seq_length for workload in workloads(config))


def _expand_stage(previous: Config, entry: StageEntry, is_first: bool) -> tuple[Config, StageEntry]:
    """Apply an entry to the previous stage's config. Return the new config, and the entry with every value."""
    refuse("", list(_entry_problems(entry, is_first)))
    length = parse(StageLength, {key: entry[key] for key in _LENGTH_KEYS if key in entry})

    overrides = {name: entry.get(name, {}) for name in ("data", "train", "model")}
    if "path" in overrides["data"]:  # New sources do not inherit the weights of the old ones.
        overrides["data"] = {"weights": None} | overrides["data"]
    if not is_first:  # A batch-size ramp ends within the first stage.
        overrides["train"] = overrides["train"] | dict.fromkeys(_RAMP_KEYS)
    sections = {}
    for name, changed_values in overrides.items():
        section = getattr(previous, name)
        sections[name] = parse(type(section), asdict(section) | changed_values, f"{name}.")
    config = replace(previous, **sections)

    steps = length_in_steps(length.steps or 0, length.tokens, config.train)
    expanded: StageEntry = {"name": length.name, "steps": steps, **_recorded_values(config, *sections)}
    if length.tokens:
        expanded["tokens"] = length.tokens  # A report groups runs by this.
    if is_first or "optim" in entry:
        optim = config.optim if is_first else parse(OptimConfig, {"schedule": "constant"} | entry["optim"], "optim.")
        expanded["optim"] = {key: getattr(optim, key) for key in _CHANGEABLE_KEYS["optim"]}
        if not is_first and "lr" not in entry["optim"]:
            del expanded["optim"]["lr"]  # The schedule then starts from the rate that was reached.
        expanded["schedule_steps"] = length.schedule_steps or steps
    return config, expanded


def _entry_problems(entry: StageEntry, is_first: bool) -> Iterator[str]:
    if (entry.get("steps") is None) == (entry.get("tokens") is None):
        yield "give its length as either steps or tokens"
    if "schedule_steps" in entry and not is_first and "optim" not in entry:
        yield "schedule_steps has no effect without an optim section, which begins a schedule"
    for section, values in entry.items():
        if section in _LENGTH_KEYS:
            continue
        if section not in _CHANGEABLE_KEYS or not isinstance(values, Mapping):
            yield f"{section} is none of {', '.join(_LENGTH_KEYS)}, or the sections {', '.join(_CHANGEABLE_KEYS)}"
        elif is_first:
            yield f"the first stage has the run's own settings, so move its {section} section to the top of the file"
        else:
            allowed = _CHANGEABLE_KEYS[section]
            for key in values:
                if key not in allowed:
                    yield f"a stage cannot change {section}.{key}, only {', '.join(allowed)}"


def describe_stage(stage: StageEntry, number: int) -> str:
    """Name a stage for a message, as in `stage 2 (anneal)`."""
    return f"stage {number + 1}" + (f" ({stage['name']})" if stage.get("name") else "")


def stage_ends(config: Config) -> list[int]:
    """Return the last step of each stage, for a config from `expand_stages`."""
    if not config.stages:
        return [config.train.steps]
    return list(accumulate(stage["steps"] for stage in config.stages))


def steps_before(config: Config, stage: int) -> int:
    """Return the step at which the stages before this one end."""
    return [0, *stage_ends(config)][stage]


def stage_of(config: Config, step: int) -> int:
    """Return the number of the stage that contains `step`, or of the nearest stage."""
    ends = stage_ends(config)
    return min(bisect.bisect_left(ends, step), len(ends) - 1)


def stage_changes(saved: Config, current: Config, count: int) -> list[str]:
    """Describe how the first `count` stages differ between two configs. Data may move, and a name is only a label."""
    descriptions = []
    current_stages = stages_of(current)
    for number, saved_stage in enumerate(stages_of(saved)[:count]):
        old = flatten(saved_stage)
        new = flatten(current_stages[number]) if number < len(current_stages) else {}
        ignored = {"name", "tokens", "data.path"}
        if all(values.get("schedule_steps") == values.get("steps") for values in (old, new)):
            ignored.add("schedule_steps")  # It only follows the stage's length.
        keys = list(old | new) if new else ["steps"]  # One line is enough for a stage that was removed.
        for key in keys:
            if key in ignored or old.get(key) == new.get(key):
                continue
            if saved.stages or current.stages:
                subject = f"in {describe_stage(saved_stage, number)}, {key}"
            else:
                subject = "train.steps" if key == "steps" else key
            descriptions.append(describe_change(subject, old.get(key), new.get(key)))
    return descriptions
