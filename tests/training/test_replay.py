"""Fingerprints, `tools/replay.py`, and the comparison of replicas before a checkpoint."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch

from shardwright.launch import command, local
from shardwright.tools import replay as tool
from shardwright.training.trainer import Trainer
from tests.support import FOUR_MICRO_BATCHES, SMALL_RUN, checkpoints, column, rows, status

# Two micro-batches would add up to the same bits in either order.
EXACT = ["train.deterministic=true", FOUR_MICRO_BATCHES, "model.hidden_dropout=0.1", "checkpoint.every=2"]
FC1, GAIN = "decoder.layers.1.mlp.fc1.weight", "decoder.layers.1.mlp_norm.weight"


def logged(world, work, *arguments):
    """A rank's output goes past `capsys`."""
    work.__globals__["say"] = partial(print, file=Path(arguments[-1]).open("a"), flush=True)  # noqa: SIM115
    return work(world, *arguments[:-1])


@pytest.fixture
def replay(call, monkeypatch, tmp_path):
    said = tmp_path / "said"
    monkeypatch.setattr(tool, "run_ranks", lambda layout, *work, **_: local.run_ranks(layout, logged, *work, said))

    def replay(run, steps, *settings):
        said.write_text("")
        return call(tool.main, run, "--steps", steps, *settings)._replace(out=said.read_text())

    return replay


def flip(values, bit=0):
    values.data.view(torch.int32).view(-1)[0] ^= 1 << bit


def after_the_gradients_of(step, fault, world):
    compute = Trainer.compute_gradients

    def faulty(trainer, number, batch):
        result = compute(trainer, number, batch)
        if number == step:
            fault(trainer)
        return result

    Trainer.compute_gradients = faulty


def flip_a_gradient(trainer):
    for piece in trainer.optimizer.pieces("grad"):
        if piece.name == FC1 and not any(piece.offsets):
            flip(piece.values)


def flip_a_replica(rank, trainer):
    for piece in trainer.optimizer.pieces("weight"):
        if piece.name == GAIN and trainer.world.rank == rank:
            flip(piece.values, bit=3)


def test_a_run_that_moves_has_the_same_fingerprints_and_replays_anywhere(train, replay):
    train("one", *EXACT)
    train("moved", *EXACT, "parallel.data=2", "train.stop_at=2")
    train("moved", *EXACT, "parallel.pipeline=2", "train.stop_at=3")
    train("moved", *EXACT, "parallel.data=2", "parallel.shard=full", "checkpoint.keep=9")
    assert len(set(column("one", "fingerprint"))) == 6
    for key in ("fingerprint", "tensor_fingerprints", "loss", "grad_norm"):
        assert column("moved", key) == column("one", key)
    before = {path: path.read_bytes() for path in Path("moved").rglob("*") if path.is_file()}
    result = replay("moved", "5-6", "parallel.data=2")
    assert result.code == 0, result.err
    assert "step_00000004, on 2 × " in result.out and "Steps 5 to 6 match the run bit for bit" in result.out
    assert "Steps 1 to 4 match the run bit for bit" in replay("moved", "2-4").out
    assert before == {path: path.read_bytes() for path in Path("moved").rglob("*") if path.is_file()}


def test_a_run_with_added_tokens_replays_from_its_first_step(train, trained, replay):
    trained("base")
    train("run", *EXACT, "init_from=base", "data.add_tokens=[wright layer]", "data.tokenizer=null", "train.steps=2")
    result = replay("run", "1-2")
    assert "Steps 1 to 2 match the run bit for bit" in result.out, result.err


def test_the_lowest_bit_of_one_gradient_is_found_at_its_step(train, replay, tamper):
    tamper(partial(after_the_gradients_of, 4, flip_a_gradient))
    train("run", *EXACT, "parallel.data=2")
    result = replay("run", "1-6")
    assert result.code == 1
    assert f"step 4 is the first that differs: the gradient of {FC1}" in result.err


def test_a_replay_that_cannot_be_exact_says_why_and_compares_to_rounding(train, replay):
    train("run", *EXACT, "train.skip_steps=[2]")
    record = rows("run")
    record[0]["computed_with"]["torch"] = "2.0.0"
    record[5]["loss"] *= 1.01
    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in record))
    result = replay("run", "1-3", "parallel.tensor=2")
    assert "cannot be exact, since parallel.tensor was 1 and is now 2; torch was 2.0.0 and is now" in result.out
    assert (result.code, result.out.splitlines()[-1]) == (0, "Steps 1 to 3 match the run to rounding.")
    assert "step 6 is the first that differs: loss was" in replay("run", "6").err
    for arguments, message in [
        (("run", "5-7"), "has recorded steps 1 to 6"),
        (("run", "5-4"), "a range such as"),
        (("nowhere", "1"), "not a run folder"),
        (("run", "1", "optim.lr=1"), "does not set the layout"),
        (("run", "1", "parallel.data=3"), "must be a multiple"),
    ]:
        assert message in replay(*arguments).err


def test_a_replay_starts_from_the_checkpoint_that_the_run_began_from(train, replay):
    train("parent", *EXACT, "train.stop_at=2", "checkpoint.keep=9")
    train("fork", *EXACT, "resume_from=parent", "optim.lr=0.02")
    train("tuned", *EXACT, "init_from=parent")
    result = train("parent", *EXACT, "checkpoint.keep=9", "parallel.tensor=2")
    assert "parallel.tensor was 1 and is now 2, so from here the run is the same only to rounding" in result.out
    assert "Steps 3 to 4 match the run bit for bit" in replay("fork", "3-4").out
    assert "Steps 1 to 2 match the run bit for bit" in replay("tuned", "1-2").out
    Path("parent/checkpoints/step_00000002").rename("gone")
    assert "step_00000002, which is not at hand" in replay("tuned", "1-2").err


def test_a_replay_goes_through_stages_each_with_its_own_settings(call, text, replay):
    stages = "stages=[{steps:3},{steps:3,train:{seq_length:32},optim:{schedule:linear}}]"
    settings = [setting for setting in SMALL_RUN if not setting.startswith("train.steps")]
    assert call(command.main, *settings, *EXACT, stages, f"data.path={text}", "run.dir=run").code == 0
    lines = replay("run", "2-5").out.splitlines()
    assert lines[1::2] == [f"Steps {steps} match the run bit for bit." for steps in ("1 to 3", "4 to 5")]


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        (["parallel.tensor=4", "model.num_query_groups=4"], r"of rank 1 on \S+ differ from the other replicas'"),
        (["parallel.data=2", "parallel.shard=full", "parallel.shard_size=1"], "of rank 0 .*, rank 1 .* each other"),
    ],
    ids=["tensor", "hsdp"],
)
def test_a_replica_that_differs_is_named_and_nothing_is_published(train, tamper, layout, named):
    tamper(partial(after_the_gradients_of, 3, partial(flip_a_replica, 1)))
    result = train("run", *EXACT[1:], *layout, ok=False)
    assert re.search(f"step 4 was not saved, since the weights {named} in {GAIN}", result.err)
    assert (status("run")[0], checkpoints("run")) == ("failed", ["step_00000002"])


def round_apart(world):
    """Make the tensor ranks round a gradient differently, as kernels that each has tuned for itself may."""
    build = Trainer.__init__

    def built(trainer, *arguments):
        build(trainer, *arguments)
        trainer.stages[0].get_parameter(GAIN).register_hook(lambda grad: grad * (1 + 1e-3 * world.rank))

    Trainer.__init__ = built


def test_tensor_ranks_that_round_a_gradient_apart_stay_equal(train, tamper):
    tamper(round_apart)
    train("run", "parallel.tensor=2")
    assert status("run") == ("finished", 6)


def spoil_a_gathered_copy(world):
    evaluate = Trainer.evaluate

    def faulty(trainer, batches):
        result = evaluate(trainer, batches)
        if world.rank == 3:
            flip(trainer.stages[0].get_parameter(FC1))
        return result

    Trainer.evaluate = faulty


def test_so_is_a_data_parallel_replica(train, tamper):
    tamper(spoil_a_gathered_copy)
    result = train("run", FOUR_MICRO_BATCHES, "parallel.data=4", "eval.every=4", "checkpoint.every=2", ok=False)
    assert re.search(f"step 4 was not saved, since the weights of rank 3 on \\S+ differ .* in {FC1}", result.err)
    assert checkpoints("run") == ["step_00000002"]
