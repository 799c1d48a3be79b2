"""From Megatron-LM's run length, batch-size ramp and learning-rate schedule to our keys, which count in steps."""

import bisect
from dataclasses import replace

from shardwright.conf.schema import TrainConfig
from shardwright.convert.families.table import Json
from shardwright.convert.megatron.flags import Flags, to_fill_in

_STYLES = ("constant", "linear", "cosine", "WSD")
_OF_THE_BATCH = ("global_batch_size", "rampup_batch_size")


def schedule_keys(flags: Flags, batch: int | None) -> Json:
    """`batch` is the global batch size, if that is known."""
    found, train = _ramp(flags, batch)

    def steps_of(quantity: str) -> int | str | None:
        """A length that is given as --QUANTITY-iters or as --QUANTITY-samples."""
        in_steps, in_samples = flags.take(f"{quantity}_iters"), flags.take(f"{quantity}_samples")
        if unread := flags.gap(f"{quantity}_iters", f"{quantity}_samples"):
            return unread
        if not in_samples:
            return in_steps
        if train is None:
            return to_fill_in(f"{quantity}_samples")
        if quantity == "lr_wsd_decay":  # which lies at the end, after any ramp
            return in_samples // train.global_batch_size
        return _steps_within(in_samples, train)

    in_samples = flags.left.get("lr_decay_samples") or flags.left.get("train_samples")
    steps = steps_of("train") or to_fill_in("train_iters")
    decay_end = steps_of("lr_decay") or steps
    warmup = steps_of("lr_warmup") or 0
    if fraction := flags.take("lr_warmup_fraction"):
        if isinstance(decay_end, str):
            warmup = to_fill_in("lr_warmup_fraction")
        elif in_samples and train:
            warmup = _steps_within(round(fraction * in_samples), train)
        else:
            warmup = round(fraction * decay_end)
    found["optim.warmup_steps"] = flags.gap("lr_warmup_fraction") or warmup

    style = flags.left.get("lr_decay_style", "linear")
    flags.take_if("lr_decay_style", *_STYLES)
    is_known = style in _STYLES and not flags.gap("lr_decay_style")
    found["optim.schedule"] = style.lower() if is_known else to_fill_in("lr_decay_style")
    wsd_steps, wsd_style = steps_of("lr_wsd_decay"), flags.take("lr_wsd_decay_style", "exponential")
    if style == "WSD" or not is_known:
        found["optim.decay_steps"] = wsd_steps
    if style == "WSD" and wsd_style != "linear":
        flags.left["lr_wsd_decay_style"] = wsd_style

    peak, floor = flags.take("lr"), flags.take("min_lr", 0)
    found["optim.lr"] = peak or to_fill_in("lr")
    if style != "constant":
        is_ratio_known = not flags.gap("min_lr") and (peak or not floor)
        found["optim.min_lr_ratio"] = round(floor / (peak or 1), 9) if is_ratio_known else to_fill_in("min_lr")
    if decay_end == steps or style == "constant":
        return found | {"train.steps": steps}
    if isinstance(steps, str) or isinstance(decay_end, str):
        return found | {"stages": to_fill_in("train_iters", "lr_decay_iters")}
    return found | {"stages": [{"steps": steps, "schedule_steps": decay_end}]}


def _steps_within(samples: int, train: TrainConfig) -> int:
    """As in Megatron-LM, a last batch that is not whole is left out."""
    return bisect.bisect_right(range(samples + 1), samples, key=train.samples_through) - 1


def _ramp(flags: Flags, batch: int | None) -> tuple[Json, TrainConfig | None]:
    """The keys of the ramp, and the settings that turn samples into steps, if those are known."""
    ramp = flags.take("rampup_batch_size")
    to_choose = dict.fromkeys(("train.ramp_batch_size", "train.ramp_steps"), to_fill_in("rampup_batch_size"))
    if batch is None or flags.gap(*_OF_THE_BATCH):
        return to_choose if ramp or flags.gap("rampup_batch_size") else {}, None
    train = TrainConfig(global_batch_size=batch)
    if not ramp or ramp[0] == batch:
        return {}, train
    first, increment, ramp_samples = ramp
    if first + increment != batch or first != increment:  # only a single doubling is the same in both
        flags.left["rampup_batch_size"] = ramp
    if batch % first:
        return to_choose, None
    samples_per_rise = ramp_samples / ((batch - first) // increment)
    steps = samples = 0
    while samples < ramp_samples:
        samples += first + int(samples / samples_per_rise) * increment
        steps += 1
    if not steps:
        return {}, train
    train = replace(train, ramp_batch_size=first, ramp_steps=steps)
    return {"train.ramp_batch_size": first, "train.ramp_steps": steps}, train
