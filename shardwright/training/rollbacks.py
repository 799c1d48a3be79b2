"""Planning a rollback after a loss spike, and the record of a run's rollbacks. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from shardwright.conf.schema import Config
from shardwright.files import read_json, write_json
from shardwright.store.url_path import AnyPath
from shardwright.stored.checkpoint import Counters

ROLLBACKS = "rollbacks.json"


@dataclass(frozen=True)
class Rollback:
    """A return from the step `noticed_at` to the checkpoint of step `returned_to`, to skip a range of steps."""

    noticed_at: int
    returned_to: int
    skip_steps: str


def next_rollback(config: Config, counters: Counters, target: int, earlier: Sequence[Rollback]) -> Rollback | None:
    """Return a rollback to the step `target`, or None if the run must give up.

    Each try from the same checkpoint skips twice as many steps as the one before.
    """
    train = config.train
    tries = sum(rollback.returned_to == target for rollback in earlier)
    if tries >= train.max_rollbacks:
        return None
    first_skipped = counters.spike_start
    last_skipped = min(first_skipped + train.spike_steps * 2**tries - 1, train.steps)
    return Rollback(counters.step, target, f"{first_skipped}-{last_skipped}")


def read_rollbacks(run: AnyPath) -> list[Rollback]:
    if not (run / ROLLBACKS).exists():
        return []
    return [Rollback(**record) for record in read_json(run / ROLLBACKS)["rollbacks"]]


def write_rollbacks(run: AnyPath, rollbacks: Sequence[Rollback]) -> None:
    write_json(run / ROLLBACKS, {"rollbacks": [asdict(rollback) for rollback in rollbacks]})


def with_rollbacks(config: Config, rollbacks: Sequence[Rollback]) -> Config:
    """Add the steps that the rollbacks skip to `train.skip_steps`, after the user's entries."""
    rollback_entries = [rollback.skip_steps for rollback in rollbacks]
    user_entries = [entry for entry in config.train.skip_steps or () if entry not in rollback_entries]
    return replace(config, train=replace(config.train, skip_steps=[*user_entries, *rollback_entries] or None))
