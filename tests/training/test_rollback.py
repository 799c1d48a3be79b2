"""`train.on_spike=rollback`, on a run some of whose batches are replaced by garbage."""

import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from shardwright.conf.schema import TrainConfig
from shardwright.data.batch import next_token_sample
from shardwright.data.blend import TrainingSamples
from shardwright.stored.checkpoint import Counters
from shardwright.training.divergence import DivergenceDetector
from shardwright.training.trainer import Trainer
from tests.support import ANY_LENGTH, assert_identical, checkpoints, column, status, stored_tensors

RUN = ["train.steps=60", "checkpoint.every=10", "train.global_batch_size=4", "train.micro_batch_size=null"]
WATCHED = [*RUN, "train.on_spike=rollback", "train.spike_steps=3"]


def plant_garbage(steps, world):
    real = TrainingSamples.sample

    def sample(self, index, vocab_size):
        noise = np.random.default_rng(index).integers(vocab_size, size=self.seq_length + 1)
        return next_token_sample(noise) if index // 4 + 1 in steps else real(self, index, vocab_size)

    TrainingSamples.sample = sample


def test_a_stretch_of_garbage_is_rolled_back_and_the_record_repeats_the_run(train, tamper):
    tamper(partial(plant_garbage, range(44, 49)))
    assert "Back to step 40, to skip steps 44-46" in train("run", *WATCHED, "train.stop_at=55").out
    train("run", *WATCHED)
    assert status("run") == ("finished", 60)
    assert column("run", "step") == list(range(1, 61))
    skipped = [rollback["skip_steps"] for rollback in json.loads(Path("run/rollbacks.json").read_text())["rollbacks"]]
    train("again", *RUN, f"train.skip_steps=[{','.join(skipped)}]")
    assert column("again") == column("run")
    assert_identical(stored_tensors("again", 60), stored_tensors("run", 60))


def test_it_gives_up_after_its_tries_on_all_ranks(train, tamper):
    tamper(partial(plant_garbage, range(42, 61)))
    result = train("run", *WATCHED, "train.max_rollbacks=2", "parallel.data=2", ok=False)
    assert "to skip steps 45-50" in result.out
    assert "train.max_rollbacks=2 tries have not got past it" in result.err
    assert "resume_from=run/checkpoints/step_00000040" in result.err
    assert checkpoints("run")[-1].endswith("_diverged")


def plant_bad_losses(steps, world):
    """Plant losses that are bad from the first of these steps on, and far worse in the others."""
    real = Trainer.step

    def step(self, number, *arguments):
        loss = 1.0 if number < steps[0] else 30.0 if number in steps[1:] else 5.0
        return real(self, number, *arguments)._replace(loss=loss)

    Trainer.step = step
    DivergenceDetector.probe = lambda *_: 5.0
    DivergenceDetector.final_weights_have_diverged = lambda *_: False


def test_a_loss_that_stays_bad_across_stages_repeats_no_step_with_another_stages_settings(train, tamper):
    tamper(partial(plant_bad_losses, [7, 31, 32, 33]))
    second = "{steps:28,train:{global_batch_size:8},optim:{lr:0.001,warmup_steps:2}}"
    settings = [*WATCHED[1:], "checkpoint.every=3", "optim=constant", "model.num_layers=1"]
    out = train("run", *settings, f"stages=[{{steps:8}},{second}]", settings=ANY_LENGTH).out
    assert "Back to step 8, to skip steps 31-33" in out
    assert column("run", "lr") == pytest.approx([0.005, *[0.01] * 7, 0.0055, *[0.001] * 27])
    assert column("run", "tokens")[:30] == [*range(64, 513, 64), *range(640, 3329, 128)]
    assert {"step_00000003", "step_00000008"} <= set(checkpoints("run"))  # the last good one, and the stage's last


@pytest.mark.parametrize("noise", [0.001, 0.3])
def test_noise_and_single_bad_batches_are_no_sustained_spike(noise):
    counters, draw, longest = Counters(), random.Random(0), 0
    detector = DivergenceDetector(counters, TrainConfig(on_spike="rollback"), vocab_size=50_000)
    for step in range(1, 20_001):
        detector.observe(step, 3 + 5 / step**0.5 + draw.gauss(0, noise) + 3 * (step % 500 == 0))
        longest = max(longest, counters.spiking)
    assert 0 < longest < 3
