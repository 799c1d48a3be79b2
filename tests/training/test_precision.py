"""16 bits: fp16's loss scale, and the options that depend on a dtype."""

import math

import pytest
import torch

from shardwright.launch.local import run_ranks
from shardwright.models.loss import ChunkCrossEntropy, output_loss
from shardwright.training import trainer as training
from shardwright.verify.parity import randomised_trainer
from tests.observe import observe, share_of_batch
from tests.options import MIXTRAL, name
from tests.support import GPT2, assert_identical, column, small_config, stored_tensors

# With every expert chosen, rounding cannot change a token's experts.
SMOOTH_MIXTURE = GPT2 | MIXTRAL | {"moe_top_k": 4, "num_layers": 2}
SIZE = {"micro_batch_size": 4}


@pytest.mark.parametrize(
    ("precision", "options", "layout"),
    [
        ("fp16", {}, {"expert": 2, "data": 2, "pipeline": 2}),
        ("fp16", {"fp32_residual_connection": True}, {"tensor": 2, "sequence": True}),
        ("bf16", {"fp32_residual_connection": True, "freeze_embedding": True}, {"pipeline": 2, "context": 2}),
        ("bf16", {"arch": "retro", "chunk_size": 4, "dec_cross_attention": [0, 1]}, {"pipeline": 2}),
        ("fp16", {"arch": "retro", "chunk_size": 4, "fp32_residual_connection": True}, {"pipeline": 2}),
    ],
    ids=name,
)
def test_16_bits_follow_fp32_to_their_rounding(precision, options, layout):
    exact = observe(small_config(SMOOTH_MIXTURE | options, train=SIZE))
    ours = observe(small_config(SMOOTH_MIXTURE | options, layout, SIZE | {"precision": precision}))
    rounding = {"fp16": 2**-11, "bf16": 2**-8}[precision]
    assert ours.losses[0] == pytest.approx(exact.losses[0], rel=2 * rounding)
    for part in ("router", ""):  # the router's, where the balancing losses must have been scaled like the main one
        found, wanted = (
            torch.cat([each.gradients[0][key].flatten() for key in exact.gradients[0] if part in key])
            for each in (ours, exact)
        )
        assert 0 < (found - wanted).norm() < math.sqrt(50) * rounding * wanted.norm()  # after some 50 roundings


def test_the_scale_keeps_small_probabilities_from_vanishing():
    def gradient_of_an_unlikely_token(scale):
        weight = torch.tensor([[0.0], [-20.0]], dtype=torch.float16, requires_grad=True)
        hidden, labels = torch.ones(1, 1, 1, dtype=torch.float16), torch.zeros(1, 1, dtype=torch.long)
        output_loss(hidden, weight, labels, ChunkCrossEntropy(0, 2, None), scale=scale).backward()
        return weight.grad[1].item() / scale

    assert gradient_of_an_unlikely_token(1) == 0
    assert gradient_of_an_unlikely_token(2**14) == pytest.approx(math.exp(-20), rel=0.01)


def steps_from_three_scales(world, config):
    found = []
    for scale, is_broken in ((2.0**20, False), (2.0**2, False), (2.0**2, True)):
        trainer = randomised_trainer(world, config)
        trainer.loss_scale = scale
        if is_broken:
            trainer.pipeline.stages[0].decoder.final_norm.register_forward_hook(lambda _, __, y: y + (y * 0).sqrt())
        result = trainer.compute_gradients(1, share_of_batch(world, config, 1))
        found.append((result.is_finite, result.grad_norm, trainer.loss_scale))
    return found


def test_an_overflow_halves_the_scale_and_loses_no_step():
    config = small_config(GPT2 | {"num_layers": 1}, {"data": 2}, SIZE | {"precision": "fp16"})
    (high, low, broken), other_rank = run_ranks(config.parallel, steps_from_three_scales, config)
    assert other_rank[:2] == [high, low]
    assert high[:2] == (True, pytest.approx(low[1], rel=1e-3))
    assert 2**2 == low[2] < high[2] < 2**16
    assert (broken[0], broken[2]) == (False, 2**2)  # a gradient that no scale mends leaves the scale alone


def double_every_other_step(world):
    training.STEPS_TO_DOUBLE_SCALE, training.FIRST_SCALE = 2, 1.0


def test_the_scale_grows_and_a_resume_keeps_it(train, tamper):
    tamper(double_every_other_step)
    settings = ["train.precision=fp16", "model.num_layers=1", "model.freeze_embedding=true"]
    train("whole", *settings)
    train("halves", *settings, "train.stop_at=3")
    train("halves", *settings)
    assert column("halves", "loss_scale") == [1, 2, 2, 4, 4, 8]
    assert_identical(stored_tensors("halves", 6), stored_tensors("whole", 6))
