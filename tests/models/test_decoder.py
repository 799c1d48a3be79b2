import math
from functools import partial

import pytest
import torch

from shardwright.launch.local import run_ranks
from shardwright.models import init
from shardwright.models.decoder import get_decoder_model, layers_of
from shardwright.models.init import Initializer
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Declaration, Normal, Piece, Placement
from shardwright.training.trainer import Trainer
from tests.observe import assemble, snapshot
from tests.support import LLAMA, assert_identical, small_config

SHAPE = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 256, "num_attention_heads": 4}


def build(seed=0, **options):
    torch.manual_seed(seed)
    return get_decoder_model(ModelParallelConfig(), **SHAPE | options).eval()


def test_the_factory_needs_no_process_group_and_is_causal():
    decoder, x = build(position_embedding_type="rope"), torch.randn(6, 2, 64)
    changed = x.clone()
    changed[4] += torch.randn(2, 64)
    before, after = decoder(x), decoder(changed)
    assert before.shape == x.shape
    assert torch.equal(before[:4], after[:4])
    assert not torch.allclose(before[5], after[5])


def test_a_middle_stage_reads_the_previous_one_and_has_no_final_norm():
    whole, middle, x = build(), build(pre_process=False, post_process=False), torch.randn(6, 2, 64)
    middle.set_input_tensor(x)
    assert not torch.allclose(middle(), whole(x))
    assert torch.equal(whole.final_norm(middle()), whole(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "mamba"}, "transformer or retro"),
        ({"hiden_size": 3}, "the nearest is hidden_size"),
        ({"activation": "swiglu", "openai_gelu": True}, "openai_gelu has no effect"),
        ({"num_query_groups": 3}, "2 or 4 would work"),
    ],
)
def test_wrong_options_are_value_errors(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


def test_first_weights_have_their_distributions():
    for name, tensor in build(init_method_std=0.05).named_parameters():
        if tensor.ndim == 1:
            assert (tensor == (0 if name.endswith("bias") else 1)).all()
        else:
            std = 0.05 / math.sqrt(2 * 2) if "proj" in name or "fc2" in name else 0.05
            assert tensor.std().item() == pytest.approx(std, rel=0.05)
            assert abs(tensor.mean()) < 4 * std / math.sqrt(tensor.numel())


def test_the_seed_and_the_name_decide_the_weights():
    first, again, other = (dict(build(seed).named_parameters()) for seed in (1, 1, 2))
    assert_identical(first, again)
    name = "layers.0.mlp.fc1.weight"
    assert not torch.equal(first[name], other[name])
    assert not torch.equal(first[name], first["layers.1.mlp.fc1.weight"])


def test_a_callers_init_methods_see_the_whole_tensor():
    decoder = build(init_method=torch.nn.init.eye_, scaled_init_method=partial(torch.nn.init.constant_, val=3))
    assert torch.equal(decoder.layers[0].mlp.fc1.weight, torch.eye(256, 64))
    assert (decoder.layers[1].attention.proj.weight == 3).all()


def test_a_piece_draws_only_its_own_tiles(monkeypatch):
    initializer, shape = Initializer(small_config().model, seed=0), (600, 700)
    normal = Declaration(Placement(shape, (), 700), Normal())
    whole = Piece("weight", shape, (0, 0), torch.empty(shape), False, normal)
    initializer.fill([whole])
    assert not torch.equal(whole.values[:256, :256], whole.values[256:512, :256])

    drawn, derive = [], init.derive_seed
    monkeypatch.setattr(init, "derive_seed", lambda *parts: drawn.append(parts[2:]) or derive(*parts))
    part = Piece("weight", shape, (250, 520), torch.empty(10, 100), False, normal)
    initializer.fill([part])
    assert torch.equal(part.values, whole.values[part.slices])
    assert drawn == [(0, 2), (1, 2)]


def first_weights(world, config):
    pieces = Trainer(world, config).optimizer.pieces("weight")
    Initializer(config.model, config.seed).fill(pieces)
    return snapshot(pieces)


def test_tensors_of_many_tiles_start_the_same_on_any_layout():
    model = LLAMA | {"num_layers": 2, "hidden_size": 288, "ffn_hidden_size": 600, "vocab_size": 777}
    configs = [small_config(model), small_config(model, {"tensor": 2, "data": 3})]
    assert_identical(*(assemble(run_ranks(config.parallel, first_weights, config)) for config in configs))


def test_stages_share_all_layers_and_the_last_has_the_fewest():
    for layers in range(1, 40):
        for stages in range(1, layers + 1):
            shares = [layers_of(stage, stages, layers) for stage in range(stages)]
            assert [layer for share in shares for layer in share] == list(range(layers))
            assert len(shares[-1]) == layers // stages >= max(map(len, shares)) - 1
