"""Where a run starts: all that is decided before a model is built. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from shardwright.conf.schema import Config
from shardwright.conf.stages import stage_ends, stage_of, steps_before
from shardwright.data.blend import Blend
from shardwright.data.dataset import identity_of
from shardwright.data.resolve import Dataset
from shardwright.data.tasks.scores import Task
from shardwright.optim.schedule import Schedule
from shardwright.store.url_path import AnyPath, path_of
from shardwright.stored.checkpoint import Checkpoint, Counters
from shardwright.stored.extras import Extras
from shardwright.training.rollbacks import Rollback, with_rollbacks


@dataclass(frozen=True)
class Start:
    """The plan that every rank gets: the config, data and checkpoint of the stage that has the run's next step.

    There are four kinds of start. A new run has no checkpoint. A run with `init_from` takes only the checkpoint's
    weights. A fork, with `resume_from`, continues another run's checkpoint, and a resumed run continues its own.
    """

    config: Config  # Every derived value has been filled in.
    dataset: Dataset
    checkpoint: Checkpoint | None  # The weights come from this checkpoint.
    is_resumed: bool  # This is true if the checkpoint is the run's own.
    changes: list[str]  # These describe the differences from the checkpoint that change results.
    extras: Extras
    stage: int = 0  # `config` and `dataset` are for this stage.
    later: Sequence[tuple[Config, Dataset]] = ()  # This has the config and the data of each later stage.
    rollbacks: Sequence[Rollback] = ()
    tasks: Sequence[Task] = ()
    fetched_tasks: Sequence[Path] = ()  # The run folder does not have these files of the cache yet.
    new_ids: range = range(0)  # The run adds these tokens to those of `init_from`.

    @property
    def folder(self) -> AnyPath:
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
        """A new copy of the counters to start with: the checkpoint's, without the statistics that no longer apply."""
        if not self.continued:
            return Counters()
        counters = replace(self.continued.counters, lr_anchor=self.schedule.anchor, lr_start=self.schedule.start_rate)
        data_changes_here = self.blend.first_sample == counters.samples
        if data_changes_here:  # Other data has another loss.
            counters.usual_loss = None
        if data_changes_here or counters.step in stage_ends(self.config):
            counters.steady_loss = None
            counters.spiking = 0
        if self.config.train.on_spike != "rollback":
            counters.spiking = 0
        if not self.is_resumed:  # A fork has no good checkpoint in its own folder yet.
            counters.proven = 0
        return counters

    @cached_property
    def schedule(self) -> Schedule:
        """The stage's learning-rate schedule, which goes on from the rate that the checkpoint had reached."""
        if not self.continued:
            return Schedule.of(self.config, self.stage)
        saved = self.continued.config
        counters = self.continued.counters
        saved_schedule = Schedule.of(saved, stage_of(saved, counters.step), counters.lr_start)
        saved_schedule = replace(saved_schedule, anchor=counters.lr_anchor)
        return saved_schedule.followed_by(self.config, self.stage, counters.step)

    @cached_property
    def blend(self) -> Blend:
        """The blend of the stage's training sources, each of which goes on from where the checkpoint left it."""
        earlier = (self.continued and self.continued.blend) or Blend([], [])
        samples_done = self.continued.counters.samples if self.continued else 0
        return earlier.continued(samples_done, self.dataset.training, self.config.train.seq_length, self.config.seed)

    @property
    def final_step(self) -> int:
        """The step after which this command ends."""
        return self.config.train.stop_at or self.config.train.steps

    @property
    def steps_before(self) -> int:
        """The last step of the stage before this one, or 0."""
        return steps_before(self.config, self.stage)

    @property
    def last_step(self) -> int:
        """The last step that this command does in this stage."""
        return min(self.final_step, stage_ends(self.config)[self.stage])

    @property
    def has_work(self) -> bool:
        return self.counters.step < self.last_step

    def next_stage(self, checkpoint: Checkpoint) -> "Start":
        """Return the start of the next stage, from the checkpoint at the end of this one."""
        (config, dataset), *later = self.later
        return replace(
            self,
            config=with_rollbacks(config, self.rollbacks),
            dataset=dataset,
            checkpoint=checkpoint,
            is_resumed=True,
            changes=[],
            extras=replace(self.extras, context=max(self.extras.context, self.config.train.seq_length)),
            stage=self.stage + 1,
            fetched_tasks=(),
            later=later,
        )

    def rollback_step(self, last_good_step: int) -> int:
        """Return the step to go back to: that of the last good checkpoint, but none within a finished stage.

        A spike is counted from within its stage, so the steps before that stage would only be repeated as they were.
        """
        return max(last_good_step, self.steps_before)

    def rolled_back(self, checkpoint: Checkpoint, rollback: Rollback, last_good_step: int) -> "Start":
        """Return the start after a rollback to a checkpoint of this stage, or to the one that it began with."""
        rollbacks = [*self.rollbacks, rollback]
        config = with_rollbacks(self.config, rollbacks)
        checkpoint = replace(checkpoint, counters=replace(checkpoint.counters, proven=last_good_step))
        start = replace(self, config=config, checkpoint=checkpoint, is_resumed=True, changes=[], rollbacks=rollbacks)
        return replace(start, fetched_tasks=())


def run_folder(config: Config) -> AnyPath:
    return path_of(config.run.dir or f"runs/{config.run.name or 'default'}")


def data_identity(dataset: Dataset) -> dict[str, str]:
    """Return digests of the data's contents. A checkpoint stores them, so that a resume notices other data."""
    identity = {"training": identity_of(dataset.training), "validation": identity_of(dataset.validation)}
    if dataset.database:
        identity["retrieval"] = dataset.database.identity
    return identity
