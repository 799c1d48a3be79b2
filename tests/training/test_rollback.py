"""`train.on_spike=rollback`, on a run some of whose batches are replaced by garbage."""

import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from shardwright.data.batch import next_token_sample
from shardwright.data.blend import TrainingSamples
from shardwright.stored.checkpoint import Counters
from shardwright.training.spikes import note_loss
from tests.support import assert_identical, column, status, stored_tensors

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
    skipped = [each["skip_steps"] for each in json.loads(Path("run/rollbacks.json").read_text())["rollbacks"]]
    train("again", *RUN, f"train.skip_steps=[{','.join(skipped)}]")
    assert column("again") == column("run")
    assert_identical(stored_tensors("again", 60), stored_tensors("run", 60))


def test_it_gives_up_after_its_tries_on_all_ranks(train, tamper):
    tamper(partial(plant_garbage, range(42, 61)))
    result = train("run", *WATCHED, "train.max_rollbacks=2", "parallel.data=2", ok=False)
    assert "to skip steps 45-50" in result.out
    assert "train.max_rollbacks=2 tries have not got past it" in result.err
    assert "resume_from=run/checkpoints/step_00000040" in result.err


@pytest.mark.parametrize("noise", [0.001, 0.3])
def test_noise_and_single_bad_batches_are_no_sustained_spike(noise):
    counters, draw, longest = Counters(), random.Random(0), 0
    for step in range(1, 20_001):
        note_loss(counters, step, 3 + 5 / step**0.5 + draw.gauss(0, noise) + 3 * (step % 500 == 0))
        longest = max(longest, counters.spiking)
    assert 0 < longest < 3
