"""Translating Megatron-LM's run length, batch-size ramp and learning-rate schedule to our keys, which count steps."""

import bisect
from dataclasses import replace

from shardwright.conf.schema import TrainConfig
from shardwright.convert.families.table import Json
from shardwright.convert.megatron.flags import Flags, to_fill_in

_DECAY_STYLES = ("constant", "linear", "cosine", "WSD")

# A number of steps, or a text from `to_fill_in` if it is unknown.
Steps = int | str


def schedule_keys(flags: Flags, global_batch_size: int | None) -> Json:
    """Take the flags of the schedule, and return our keys. `global_batch_size` is None if it is unknown."""
    keys, batch_schedule = _ramp_keys(flags, global_batch_size)
    decay_samples = flags.remaining.get("lr_decay_samples") or flags.remaining.get("train_samples")
    steps = _take_steps(flags, "train", batch_schedule) or to_fill_in("train_iters")
    decay_end = _take_steps(flags, "lr_decay", batch_schedule) or steps
    keys["optim.warmup_steps"] = _warmup_steps(flags, decay_end, decay_samples, batch_schedule)
    style = flags.remaining.get("lr_decay_style", "linear")
    keys |= _decay_keys(flags, style, batch_schedule)
    keys |= _learning_rate_keys(flags, style)
    if decay_end == steps or style == "constant":
        keys["train.steps"] = steps
    elif isinstance(steps, str) or isinstance(decay_end, str):
        keys["stages"] = to_fill_in("train_iters", "lr_decay_iters")
    else:
        keys["stages"] = [{"steps": steps, "schedule_steps": decay_end}]
    return keys


def _take_steps(flags: Flags, quantity: str, batch_schedule: TrainConfig | None) -> Steps | None:
    """Take a length that is given as --QUANTITY-iters or as --QUANTITY-samples, and return it in steps."""
    steps = flags.take(f"{quantity}_iters")
    samples = flags.take(f"{quantity}_samples")
    if placeholder := flags.placeholder(f"{quantity}_iters", f"{quantity}_samples"):
        return placeholder
    if not samples:
        return steps
    if batch_schedule is None:
        return to_fill_in(f"{quantity}_samples")
    if quantity == "lr_wsd_decay":  # This decay lies at the end of the run, after any ramp.
        return samples // batch_schedule.global_batch_size
    return _steps_within(samples, batch_schedule)


def _steps_within(samples: int, batch_schedule: TrainConfig) -> int:
    """Count the steps that fit into a run's first `samples`. As in Megatron-LM, a last partial batch is left out."""
    return bisect.bisect_right(range(samples + 1), samples, key=batch_schedule.samples_through) - 1


def _warmup_steps(
    flags: Flags, decay_end: Steps, decay_samples: int | None, batch_schedule: TrainConfig | None
) -> Steps:
    """Take the length of the warm-up, which may be a fraction of the decay's steps or samples."""
    steps = _take_steps(flags, "lr_warmup", batch_schedule) or 0
    fraction = flags.take("lr_warmup_fraction")
    if not fraction:
        return flags.placeholder("lr_warmup_fraction") or steps
    if isinstance(decay_end, str):
        return to_fill_in("lr_warmup_fraction")
    if decay_samples and batch_schedule:
        return _steps_within(round(fraction * decay_samples), batch_schedule)
    return round(fraction * decay_end)


def _decay_keys(flags: Flags, style: str, batch_schedule: TrainConfig | None) -> Json:
    """Take the flags for the shape of the decay. Those that ask for a shape that we lack remain, to be reported."""
    flags.take_if("lr_decay_style", *_DECAY_STYLES)
    is_known = style in _DECAY_STYLES and not flags.placeholder("lr_decay_style")
    keys: Json = {"optim.schedule": style.lower() if is_known else to_fill_in("lr_decay_style")}
    wsd_steps = _take_steps(flags, "lr_wsd_decay", batch_schedule)
    wsd_style = flags.take("lr_wsd_decay_style", "exponential")
    if style == "WSD" or not is_known:
        keys["optim.decay_steps"] = wsd_steps
    if style == "WSD" and wsd_style != "linear":
        flags.put_back("lr_wsd_decay_style", wsd_style)
    return keys


def _learning_rate_keys(flags: Flags, style: str) -> Json:
    lr = flags.take("lr")
    min_lr = flags.take("min_lr", 0)
    keys = {"optim.lr": lr or to_fill_in("lr")}
    if style != "constant":
        is_ratio_known = not flags.placeholder("min_lr") and (lr or not min_lr)
        keys["optim.min_lr_ratio"] = round(min_lr / (lr or 1), 9) if is_ratio_known else to_fill_in("min_lr")
    return keys


def _ramp_keys(flags: Flags, global_batch_size: int | None) -> tuple[Json, TrainConfig | None]:
    """Take the batch-size ramp. Return its keys, and a config that turns samples into steps, if that is known."""
    ramp = flags.take("rampup_batch_size")
    keys_to_fill_in = dict.fromkeys(("train.ramp_batch_size", "train.ramp_steps"), to_fill_in("rampup_batch_size"))
    if global_batch_size is None or flags.placeholder("global_batch_size", "rampup_batch_size"):
        may_have_ramp = ramp or flags.placeholder("rampup_batch_size")
        return (keys_to_fill_in if may_have_ramp else {}), None
    without_ramp = TrainConfig(global_batch_size=global_batch_size)
    if not ramp or ramp[0] == global_batch_size:
        return {}, without_ramp
    first_size, increment, ramp_samples = ramp
    # Our ramp equals theirs only if it is a single doubling.
    if first_size + increment != global_batch_size or first_size != increment:
        flags.put_back("rampup_batch_size", ramp)
    if global_batch_size % first_size:
        return keys_to_fill_in, None
    samples_per_increment = ramp_samples / ((global_batch_size - first_size) // increment)
    steps = 0
    samples = 0
    while samples < ramp_samples:
        samples += first_size + int(samples / samples_per_increment) * increment
        steps += 1
    if not steps:
        return {}, without_ramp
    keys = {"train.ramp_batch_size": first_size, "train.ramp_steps": steps}
    return keys, replace(without_ramp, ramp_batch_size=first_size, ramp_steps=steps)
