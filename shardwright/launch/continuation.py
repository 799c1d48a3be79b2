"""Going on from a checkpoint with other settings: which are refused, and what the others do to the data."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace

from shardwright.conf.advice import spell
from shardwright.conf.model_schema import TRAINING_OPTIONS, TUNABLE_OPTIONS
from shardwright.conf.parse import flatten
from shardwright.conf.schema import Config
from shardwright.data.blend import Blend
from shardwright.data.dataset import Source
from shardwright.data.resolve import Dataset
from shardwright.errors import UserError, refuse
from shardwright.stored.checkpoint import Checkpoint

_FREEZING = ("recipe", "optim.groups", "model.freeze_embedding")  # the keys that start so can freeze weights


def refuse_other_model(checkpoint: Checkpoint, different: dict[str, str]) -> None:
    shape = [key for key in different if key.startswith("model.") and key[6:] not in TRAINING_OPTIONS + TUNABLE_OPTIONS]
    refuse(f"the weights of {checkpoint.path} do not fit this model", [different[key] for key in shape])


def refuse_missing_state(checkpoint: Checkpoint, config: Config, different: Collection[str]) -> None:
    """A run can go on only with the optimizer state that it has stored."""
    saved, fork = checkpoint.config, f"start a new run from its weights with init_from={checkpoint.path} run.name=NAME"
    if saved.optim.name != config.optim.name:
        raise UserError(
            f"{checkpoint.path} has the state of optim.name={saved.optim.name}, and not of {config.optim.name}. Keep "
            f"that optimizer, or {fork}"
        )
    if not (keys := [key for key in different if key.startswith(_FREEZING)]):
        return
    from shardwright.optim.groups import frozen_names  # which takes seconds to import

    if thawed := sorted(frozen_names(saved) - frozen_names(config)):
        more = f", like {len(thawed) - 1} more" * (len(thawed) > 1)
        values = flatten(asdict(saved))
        kept = " ".join(f"{key}={spell(values[key])}" for key in keys)
        raise UserError(
            f"{thawed[0]} was frozen in {checkpoint.path}{more}, so it has no optimizer state to go on with. That run "
            f"goes on only with {kept}. To train other weights, {fork}"
        )


def with_known_splits(dataset: Dataset, known: Sequence[Source]) -> Dataset:
    """What a run has held out stays held out, so that it also knows where it stands in the rest."""
    ranges = {source.identity: source.ranges for source in known}
    training = [replace(source, ranges=ranges.get(source.identity, source.ranges)) for source in dataset.training]
    return replace(dataset, training=training)


def describe_sources(old: Blend, new: Blend, sample: int) -> Iterator[str]:
    """Of those that do not simply go on."""
    before = {cursor.stream: cursor for cursor in [*old.cursors_at(sample), *(each for _, each in old.resting)]}
    for source, cursor in zip(new.sources, new.cursors_at(sample), strict=True):
        if (earlier := before.get(cursor.stream)) is None:
            repeats = ", so it repeats text" * any(map(source.is_remade_of, old.known))
            yield f"{source.name} is new to this run, and starts at its first sample{repeats}"
        elif cursor.epoch > earlier.epoch:
            yield (
                f"{source.name} leaves epoch {earlier.epoch + 1} after {earlier.epochs % 1:.0%} and starts the next, "
                "since the rest cannot be ordered for this sequence length and seed"
            )
