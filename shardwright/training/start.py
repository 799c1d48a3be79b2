"""Where a run starts: all that is settled before a model is built. Importing this imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from shardwright.conf.schema import Config
from shardwright.conf.stages import stage_ends, stage_of, steps_before
from shardwright.data.blend import Blend
from shardwright.data.dataset import identity_of
from shardwright.data.resolve import Dataset
from shardwright.data.tasks import Task
from shardwright.optim.schedule import Schedule
from shardwright.stored.checkpoint import Checkpoint, Counters
from shardwright.stored.extras import Extras
from shardwright.training.spikes import Rollback, with_rollbacks


@dataclass(frozen=True)
class Start:
    config: Config  # with nothing left to derive
    dataset: Dataset
    checkpoint: Checkpoint | None  # where the weights come from
    is_resumed: bool  # whether that is the run's own checkpoint
    changes: list[str]  # of results, against the checkpoint
    extras: Extras
    stage: int = 0  # the one that `config` and `dataset` are for
    later: Sequence[tuple[Config, Dataset]] = ()  # of the stages after it
    rollbacks: Sequence[Rollback] = ()
    tasks: Sequence[Task] = ()

    @property
    def folder(self) -> Path:
        return run_folder(self.config)

    @property
    def takes_weights_only(self) -> bool:
        return self.config.init_from is not None and not self.is_resumed

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint, if the run goes on with its whole state."""
        return None if self.takes_weights_only else self.checkpoint

    @property
    def counters(self) -> Counters:
        if not self.continued:
            return Counters()
        counters = self.continued.counters
        if self.blend.first_sample == counters.samples:  # other data has another loss
            counters = replace(counters, usual_loss=None)
        if self.blend.first_sample == counters.samples or counters.step in stage_ends(self.config):
            counters = replace(counters, steady_loss=None, spiking=0)
        if self.config.train.on_spike != "rollback":
            counters = replace(counters, spiking=0)
        counters = replace(counters, lr_anchor=self.schedule.anchor, lr_start=self.schedule.start_rate)
        return replace(counters, proven=counters.proven * self.is_resumed)

    @cached_property
    def schedule(self) -> Schedule:
        if not self.continued:
            return Schedule.of(self.config, self.stage)
        saved, counters = self.continued.config, self.continued.counters
        so_far = Schedule.of(saved, stage_of(saved, counters.step), counters.lr_start)
        return replace(so_far, anchor=counters.lr_anchor).followed_by(self.config, self.stage, counters.step)

    @cached_property
    def blend(self) -> Blend:
        earlier = (self.continued and self.continued.blend) or Blend([], [])
        config, sample = self.config, self.continued.counters.samples if self.continued else 0
        return earlier.continued(sample, self.dataset.training, config.train.seq_length, config.seed)

    @property
    def final_step(self) -> int:
        return self.config.train.stop_at or self.config.train.steps

    @property
    def steps_before(self) -> int:
        """The last step of the stage before this one, or 0."""
        return steps_before(self.config, self.stage)

    @property
    def last_step(self) -> int:
        """Within its stage."""
        return min(self.final_step, stage_ends(self.config)[self.stage])

    @property
    def has_work(self) -> bool:
        return self.counters.step < self.last_step

    def next_stage(self, checkpoint: Checkpoint) -> "Start":
        """From the checkpoint at this stage's end."""
        (config, dataset), *later = self.later
        config = with_rollbacks(config, self.rollbacks)
        start = replace(self, config=config, dataset=dataset, checkpoint=checkpoint, is_resumed=True)
        extras = replace(self.extras, context=max(self.extras.context, self.config.train.seq_length))
        return replace(start, extras=extras, changes=[], stage=self.stage + 1, later=later)

    def rollback_step(self, proven: int) -> int:
        """Return the step to go back to: that of the last good checkpoint, but none within a finished stage.

        A spike is counted from within its stage, so the steps before that stage would only be repeated as they were.
        """
        return max(proven, self.steps_before)

    def rolled_back(self, checkpoint: Checkpoint, rollback: Rollback, proven: int) -> "Start":
        """Go on from a checkpoint of this stage, or from the one that it began with."""
        rollbacks = [*self.rollbacks, rollback]
        config = with_rollbacks(self.config, rollbacks)
        checkpoint = replace(checkpoint, counters=replace(checkpoint.counters, proven=proven))
        return replace(self, config=config, checkpoint=checkpoint, is_resumed=True, changes=[], rollbacks=rollbacks)


def run_folder(config: Config) -> Path:
    return Path(config.run.dir or f"runs/{config.run.name or 'default'}")


def data_identity(dataset: Dataset) -> dict[str, str]:
    identity = {"training": identity_of(dataset.training), "validation": identity_of(dataset.validation)}
    return identity | ({"retrieval": dataset.database.identity} if dataset.database else {})
