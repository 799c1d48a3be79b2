"""Every option of the factory against the oracle, forward and backward."""

import random
from dataclasses import fields
from typing import Literal, get_args, get_origin

import pytest
import torch

from shardwright.conf.model_schema import RETRO_OPTIONS, ModelConfig
from shardwright.models.decoder import get_decoder_model
from shardwright.models.scope import KeyValueCache
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.registry import ACTIVATIONS, NORMS
from tests.models.oracle import Oracle
from tests.options import ALONE, COMPUTATION, EMBEDDING, FUNCTION, ROPE, covering, name
from tests.support import assert_tensors_agree

SHAPE = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 24, "num_attention_heads": 4, "num_query_groups": 2}
QUIET = {"hidden_dropout": 0, "attention_dropout": 0, "init_method_std": 0.2}
EACH = [{}, *(pick for picks in (FUNCTION | COMPUTATION).values() for pick in picks[1:]), *ALONE]
COMBINED = covering(FUNCTION | COMPUTATION, random.Random(0))


def build(options):
    torch.manual_seed(0)
    decoder = get_decoder_model(ModelParallelConfig(), **SHAPE | QUIET | options)
    for tensor in decoder.state_dict().values():
        if tensor.ndim == 1:
            tensor.add_(0.2 * torch.randn(tensor.shape))
    return decoder


def inputs_for(options, length=12, batch=3):
    generator = torch.Generator().manual_seed(1)
    inputs = {}
    if options.get("decoder_attn_mask_type") == "padding":
        inputs["mask"] = torch.arange(length)[:, None] < torch.tensor([length, 5, 0])
    if options.get("reset_attention_mask"):
        inputs["documents"] = (torch.rand(length, batch, generator=generator) < 0.3).cumsum(0)
    if "decoder" in options.get("layer_type", ""):
        inputs["context"] = torch.randn(7, batch, 32, generator=generator)
        inputs["context_mask"] = torch.arange(7)[:, None] < torch.tensor([0, 7, 3])
    return torch.randn(length, batch, 32, generator=generator), inputs


def results(call, weights, x, inputs, extra_loss=lambda: 0):
    """The output, and the gradients of the weights and inputs under a random projection of it."""
    floats = {"x": x} | {key: value for key, value in inputs.items() if value.is_floating_point()}
    y = call(x.requires_grad_(), **inputs | {key: floats[key].requires_grad_() for key in floats if key != "x"})
    loss = (y * torch.randn(y.shape, generator=torch.Generator().manual_seed(2))).mean() + extra_loss()
    gradients = torch.autograd.grad(loss, list((weights | floats).values()))
    return {"y": y.detach().float()}, {key: g.float() for key, g in zip(weights | floats, gradients, strict=True)}


def assert_matches_the_oracle(options, training=True, kind=Oracle, inputs_for=inputs_for, **sizes):
    decoder, (x, inputs) = build(options).train(training), inputs_for(options, **sizes)
    parameters = dict(decoder.named_parameters())
    doubles = {key: tensor.double().requires_grad_() for key, tensor in decoder.state_dict().items()}
    oracle = kind(doubles, training, **SHAPE | options)
    wide = {key: value.double() if value.is_floating_point() else value for key, value in inputs.items()}
    trained = {key: doubles[key] for key in parameters}
    wanted = results(oracle, trained, x.double(), wide, lambda: oracle.extra_loss * training)
    for ours, theirs in zip(results(decoder, parameters, x, inputs), wanted, strict=True):
        assert_tensors_agree(ours, theirs)


@pytest.mark.parametrize("options", EACH, ids=name)
def test_an_option_matches_the_oracle(options):
    assert_matches_the_oracle(options)


@pytest.mark.parametrize("options", COMBINED, ids=map(str, range(len(COMBINED))))
def test_combined_options_match_the_oracle(options):
    assert_matches_the_oracle(options)


@pytest.mark.parametrize("options", FUNCTION["mixture"][1:], ids=name)
def test_in_evaluation_a_router_takes_the_best_experts_and_drops_nothing(options):
    assert_matches_the_oracle(options, training=False)


@pytest.mark.parametrize("kind", ["alibi", "relative", "kerple", "sandwich", "xpos"])
def test_positions_far_apart_with_heads_that_are_no_power_of_two(kind):
    options = {"position_embedding_type": kind, "num_attention_heads": 6, "kv_channels": 4, "num_layers": 1}
    assert_matches_the_oracle(options, length=150, batch=1)


def test_the_lists_have_every_option_and_value():
    picks = [*EACH, *EMBEDDING["embedding"], SHAPE | QUIET]
    elsewhere = {
        "arch",
        "attention",
        "mlp",
        "options",
        *RETRO_OPTIONS,
        "vocab_size",
        "max_position_embeddings",
        "precision",
    }
    elsewhere |= {"mtp_num_layers", "mtp_loss_scaling_factor", "layer_pattern", "transforms"}
    elsewhere |= {"ffn_dropout", "moe_dropout", "sequence_parallel", "parent_model_type"}
    # The families of transformers are the oracle for these, and QK-clip belongs to the optimizer's tests.
    elsewhere |= {
        "attention_output_gate",
        "moe_shared_expert_gate",
        "attn_logit_softcapping",
        "final_logit_softcapping",
    }
    elsewhere |= {"qk_clip"}
    # Pointwise recomputation is the compiler's work, which tests/cuda/test_values.py checks.
    for option in (option for option in fields(ModelConfig) if option.name not in elsewhere):
        values = [pick[option.name] for pick in picks if option.name in pick]
        literals = [kind for kind in (option.type, *get_args(option.type)) if get_origin(kind) is Literal]
        untested = [
            v
            for kind in literals
            for v in get_args(kind)
            if v not in [*values, option.default, "sinkhorn", "retrieval_decoder", "pointwise"]
        ]
        assert values, option.name
        assert not untested
    for choice in (ACTIVATIONS, NORMS):
        key = choice.key.removeprefix("model.")
        own = {name for name, entry in choice.items() if entry.__module__.startswith("shardwright.")}
        assert own == {pick.get(key, getattr(ModelConfig, key)) for pick in picks}


CACHED = [
    *FUNCTION["positions"],
    *FUNCTION["mask"][1:4],
    *FUNCTION["mixture"][1:],
    {"use_flash_attention": False} | ROPE,
]


@pytest.mark.parametrize("options", CACHED, ids=name)
def test_a_cache_gives_the_whole_forward_pass_piece_by_piece(options):
    decoder, (x, inputs), cache = build(options).eval(), inputs_for(options), KeyValueCache()
    pieces = [
        decoder(x[first:last], cache=cache, **{key: value[:last] for key, value in inputs.items()})
        for first, last in [(0, 4), (4, 5), (5, 9), (9, 10), (10, 12)]
    ]
    assert_tensors_agree({"y": torch.cat(pieces)}, {"y": decoder(x, **inputs)})


@pytest.mark.parametrize("kernel", [{}, {"use_flash_attention": False}, {"position_embedding_type": "alibi"}], ids=name)
def test_one_document_does_not_reach_the_next(kernel):
    decoder, x = build({"reset_attention_mask": True} | kernel), torch.randn(10, 1, 32)
    documents, changed = (torch.arange(10)[:, None] >= 4).int(), x.clone()
    changed[:4] = torch.randn(4, 1, 32)
    before, after = decoder(x, documents=documents), decoder(changed, documents=documents)
    assert torch.equal(before[4:], after[4:])
    assert not torch.allclose(before[:4], after[:4])


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({"layer_type": "decoder"}, {}, "a context is needed"),
        ({}, {"context": torch.ones(2, 3, 32)}, "has no effect without"),
        ({"reset_attention_mask": True}, {}, "`documents` is needed"),
        ({}, {"mask": torch.ones(3, 12, dtype=torch.bool)}, r"\[12, 3\]"),
        ({}, {"mask": torch.zeros(12, 3)}, "floats"),
        ({"decoder_attn_mask_type": "padding"}, {"cache": KeyValueCache()}, "a cache needs a causal mask"),
    ],
)
def test_inputs_that_do_not_fit_the_options_are_refused(options, inputs, message):
    with pytest.raises(ValueError, match=message):
        build(options)(torch.ones(12, 3, 32), **inputs)


@pytest.mark.parametrize("options", FUNCTION["mixture"][1:], ids=name)
def test_padding_takes_no_part_in_routing(options):
    assert_matches_the_oracle(options | {"decoder_attn_mask_type": "padding", "num_layers": 3})


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_decoder_may_be_cast(dtype):
    options = {"position_embedding_type": "alibi", "layer_type": "decoder", "num_moe_experts": 2, "moe_top_k": 2}
    x, inputs = inputs_for(options)
    y, exact = build(options).to(dtype)(x, **inputs), build(options)(x, **inputs)
    assert y.dtype == dtype
    assert (y - exact).norm() < 8 * max(torch.finfo(dtype).eps, 2**-23) * exact.norm()
