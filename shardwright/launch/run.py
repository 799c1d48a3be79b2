"""Start-up, from the composed config to the training loop. Each step is a call to a function in another module.

    command.py        1. Compose the config from the command line, and call `resolve_config` and `launch`.
    resolve_config    2. Take the model's shape from `init_from`.
                      3. Check the config and its paths.
                      4. Fit the config to the machine.
    plan_start        5. Find the checkpoint.
                      6. Resolve the data.
                      7. Check that the config, the checkpoint and the data fit together.
    launch            8. After calling `plan_start`, lock the run folder.
                      9. Start the ranks.
    train_rank       10. Build the trainer.
                     11. Run the loop.

A stage is here a range of steps with its own data or schedule (see conf/stages.py), and not a pipeline stage.

Steps 8 and 9 come in three forms: this process starts the ranks, or it is one rank that torchrun or srun has started,
or it makes a job for Slurm or Kubernetes, whose ranks come back here through job.py.
Importing torch takes seconds, so it is imported only after the config's checks.
"""

import sys
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from shardwright.conf.launch_checks import launch_problems
from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.schema import Config
from shardwright.convert.formats import describe_formats
from shardwright.errors import UserError, refuse
from shardwright.launch import continuation, slurm, stage_data
from shardwright.launch.batch_script import batch_script
from shardwright.launch.checks import check_stages
from shardwright.launch.environment import started_ranks
from shardwright.launch.inherit import resolve_models
from shardwright.launch.input_paths import refuse_missing_inputs
from shardwright.launch.length import with_counted_length
from shardwright.launch.local import PRELOAD, run_ranks, warm_up
from shardwright.launch.machine import (
    check_device,
    check_kernels,
    count_gpus,
    fit_to_cluster,
    fit_to_machine,
    set_cuda_max_connections,
)
from shardwright.launch.manifest import write_manifest
from shardwright.launch.next_steps import next_steps
from shardwright.launch.origin import check_origin, find_starting_point, with_saved_origin
from shardwright.launch.recipe_models import check_companion_tokenizers, check_pinned_weights
from shardwright.launch.validation import refuse_trained_validation
from shardwright.loggers.follower import check_logger, following
from shardwright.progress import say
from shardwright.stored.checkpoint import Checkpoint
from shardwright.training.run_folder import RunFolder
from shardwright.training.start import Start
from shardwright.training.stopping import Stop
from shardwright.urls import is_url

if TYPE_CHECKING:
    from shardwright.parallel.world import World


def resolve_config(config: Config, given: Collection[str] = ()) -> Config:
    """Check the config, and fill in what follows from `init_from` and the hardware.

    `given` names the keys that the user has set explicitly, as opposed to those that have their defaults.
    """
    # 2. Take the model's shape from the checkpoint that the run starts from, and add the recipe's own models.
    if is_url(config.run.dir or ""):  # That asks a server, which is not worth waiting for if the launcher is wrong.
        refuse("the config is not valid", list(launch_problems(config)))
    config = resolve_models(config, given)

    # 3. Check the rules that involve more than one key. Some need the run's length, which may be given in epochs.
    config = with_counted_length(
        config, partial(print, file=sys.stderr)
    )  # A dry run's output must stay a valid script.
    check_stages(config)

    # 4. Fit the config to the nodes that the job will ask for, or to this machine.
    if config.launcher.kind != "local":
        if started_ranks():
            raise UserError(
                f"launcher={config.launcher.kind} is for making a job. Under torchrun or srun, leave it out."
            )
        check_device(config, config.launcher.gpus_per_node)
        return fit_to_cluster(config)
    if started_ranks():
        set_cuda_max_connections(config)
    else:  # Ranks that are running already must all learn of a path that one host lacks.
        refuse_missing_inputs(config)
    gpus = count_gpus()
    check_device(config, gpus)
    check_kernels(config, gpus > 0)
    check_logger(config.logger)
    return fit_to_machine(config, gpus, started_ranks())


def plan_start(config: Config, say: Callable[[str], None]) -> Start:
    """Find the checkpoint and every stage's data, and refuse what does not fit. This only reads the run folder.

    `say` prints a line for the user.
    """
    # 5. Find the checkpoint, and the stage that has the next step.
    point = find_starting_point(config)
    tasks = stage_data.find_eval_tasks(config, say)  # A wrong name shows before any text is tokenized.
    checkpoint = stage_data.relocate_finished_stages(point, say)

    # Steps 6 and 7 cover this stage and all later ones, so that a mistake in the last stage shows before step 1.
    start = plan_stage(point.config, checkpoint, point.is_resumed, say, point.stage, point.ended_stage)
    start = stage_data.with_eval_tasks(start, tasks, point.stage_configs, say)
    later = stage_data.plan_later_stages(start, point.stage_configs, say)
    return replace(start, later=later, rollbacks=point.rollbacks)


def plan_stage(
    config: Config,
    checkpoint: Checkpoint | None,
    is_resumed: bool,
    say: Callable[[str], None],
    stage: int = 0,
    ended_stage: Config | None = None,
) -> Start:
    """Return the `Start` of one stage, with its data resolved and checked against the checkpoint, if there is one.

    If the checkpoint was saved at the end of the previous stage, `ended_stage` is the previous stage's config.
    """
    check_origin(config, checkpoint)
    check_pinned_weights(config)
    if checkpoint and is_resumed:
        config = with_saved_origin(config, checkpoint.config)

    # 6. Resolve the tokenizer and the data, and fill in the sizes of the model that follow from them.
    start = stage_data.resolve_data(config, checkpoint, is_resumed, stage, ended_stage, say)
    start = replace(start, config=stage_data.fit_model_to_data(config, start.dataset, start.checkpoint))

    # 7. Check that they fit. A retrieval database may take long to build, so the checks that do not need it go first.
    check_companion_tokenizers(start.config, start.dataset.tokenizer)
    if start.continued:
        continuation.check_state_fits(start, ended_stage)
    else:
        refuse_trained_validation(start.config, start.dataset, trained_on=[], validated_on=[], say=say)
    config, dataset = stage_data.with_architecture_data(start.config, start.dataset, say)
    start = replace(start, config=config, dataset=dataset)
    return replace(start, changes=continuation.review_changes(start, ended_stage, say))


def launch(config: Config) -> Stop | None:
    """Train a run's remaining steps, or make a job for them. Return what stopped the run early, if anything.

    The config must have been through `resolve_config`.
    """
    if config.launcher.kind != "local":
        make_job = _submit_job if config.launcher.kind == "slurm" else write_manifest
        # The job's config has no launcher: set-up lines may hold secrets, which must not reach a checkpoint.
        make_job(replace(config, launcher=LauncherConfig()), config.launcher)
        # A dry run has printed the batch script or the manifest, and its output must remain a valid one.
        prefix = "# " if config.launcher.dry_run else ""
        say(prefix + describe_formats(config))
        return None
    if started_ranks():
        return _run_as_rank(config)
    return _run_on_this_machine(config)


def _run_on_this_machine(config: Config) -> Stop | None:
    """Start all ranks as children of this process, and wait for them."""
    set_cuda_max_connections(config)
    on_gpus = count_gpus() > 0
    if not on_gpus:
        warm_up([PRELOAD])  # The ranks' imports then run while the data is prepared.
    start = plan_start(config, say)
    folder = RunFolder(start.folder)
    if not start.has_work:
        say(folder.close_without_training(start))
        return None

    # 8. Lock the run folder, and start the logger that follows its metrics.
    with folder.claimed(start), following(start):
        say(describe_formats(config, start.extras.context))
        # 9. Start a process for each rank.
        stops = run_ranks(
            config.parallel, train_rank, start, on_gpus=on_gpus, timeout=config.run.timeout, can_stop=True
        )
    return stops[0]


def _run_as_rank(config: Config) -> Stop | None:
    """Train as one of the ranks that torchrun or srun has started."""
    import_module(PRELOAD)
    from shardwright.launch import rank

    # 9. The ranks are running already, and join each other.
    with rank.joined(config) as world:
        # Every rank plans, so that hosts with caches of their own each prepare raw text.
        start = world.on_all_ranks(lambda: plan_start(config, say), is_alike=True)
        rank.check_ranks_agree(world, start)
        if not start.has_work:
            folder = RunFolder(start.folder)
            world.on_all_ranks(lambda: say(folder.close_without_training(start)) if world.is_leader else None)
            return None

        # 8. The leader, which is rank 0, locks the run folder.
        with rank.claimed_by_leader(world, start) as failures:
            return rank.run_watched(world, train_rank, start, failures)


def _submit_job(config: Config, launcher: LauncherConfig) -> None:
    """Check the run as far as is possible without its nodes, and submit it. A dry run only prints the script."""
    script = batch_script(config, launcher, slurm.job_folder(config).absolute())
    if launcher.dry_run:
        say(script.rstrip())
        return
    slurm.check_submission(config, launcher)
    start = plan_start(config, say)
    folder = RunFolder(start.folder)
    if not start.has_work:
        say(folder.close_without_training(start))
        return

    # 8. Lock the run folder while the job's files are written.
    with folder.claimed(start):
        # 9. Slurm starts the ranks. Each of them runs job.py, which calls `launch` with the resolved config.
        slurm.submit(config, launcher, script, start.counters.step)


def train_rank(world: "World", start: Start) -> Stop | None:
    """Train on one rank, with a new trainer and loop for each stage and after each rollback."""
    # Only the ranks need megatron-core, and not the process that starts them.
    from shardwright.launch.build_trainer import build_trainer
    from shardwright.training.closing import close_run
    from shardwright.training.loop import Loop
    from shardwright.training.restarts import free_previous_model, prepare_restart

    began = time.monotonic()
    suggestions = next_steps(start)
    while True:
        # 10. Build the model and the optimizer, and fill them from the checkpoint or the recipe.
        trainer = build_trainer(world, start)

        # 11. Run the loop.
        loop = Loop(trainer, start)
        last_row = loop.train()
        if loop.has_ended_run:
            break
        start = prepare_restart(loop)
        del trainer, loop
        free_previous_model()

    if loop.folder:
        seconds = time.monotonic() - began
        close_run(loop.folder, start.config.train, loop.counters, loop.stop, last_row, seconds, suggestions)
    return loop.stop
