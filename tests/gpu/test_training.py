"""Training on the device, on one rank and over NCCL, against one CPU process in fp32."""

from functools import cache

import pytest

from tests.gpu.support import COMPILING, assert_close, needs
from tests.kernels.test_flex import DOCUMENTS
from tests.observe import assert_parity, observe, observe_all
from tests.options import MIXTRAL, RETRO, name
from tests.parallel.test_parity import INTERLEAVED, SEQUENCE, use_small_buckets
from tests.support import FOUR_MICRO_BATCHES, GPT2, LLAMA, assert_identical, column, small_config, stored_tensors

pytestmark = pytest.mark.gpu
QUIET = {"init_method_std": 0.1}
MODELS = {
    "gpt2": QUIET | GPT2,
    "llama": QUIET | LLAMA | DOCUMENTS | {"ffn_hidden_size": 64},
    "mixture": QUIET | LLAMA | MIXTRAL | {"moe_top_k": 4},  # all are chosen, so rounding cannot change the choice
    "sparse": QUIET | LLAMA | MIXTRAL,
    "retro": QUIET | LLAMA | RETRO,
}


@cache
def on_the_cpu(model, rule="adamw"):
    return observe(small_config(MODELS[model], optim={"name": rule}))


def assert_follows_the_cpu(device, model, layout, precisions, compiled, rule="adamw"):
    trains = ({"precision": precision, "compile": compiled} for precision in precisions)
    configs = [small_config(MODELS[model], layout, train, {"name": rule}) for train in trains]
    needs(device, configs[0].parallel.world_size)
    exact = on_the_cpu(model, rule)
    for precision, ours in zip(precisions, observe_all(configs, use_small_buckets, device.type == "cuda"), strict=True):
        if precision == "fp32":
            assert_parity(ours, exact)
        else:
            assert ours.losses == pytest.approx(exact.losses, rel=2**-7)
            assert_close(ours.gradients[0], exact.gradients[0], precision)


@COMPILING
@pytest.mark.parametrize("model", ["gpt2", "llama", "mixture", "retro"])
def test_one_rank_in_bf16(model, compiled, device):
    assert_follows_the_cpu(device, model, {}, ["bf16"], compiled)


@COMPILING
def test_one_rank_routes_as_the_cpu_does(compiled, device):
    assert_follows_the_cpu(device, "sparse", {}, ["fp32"], compiled)


@pytest.mark.parametrize(
    ("model", "layout", "compiled"),
    [
        ("mixture", {}, False),
        ("gpt2", {}, True),
        ("llama", {"data": 2}, True),
        ("mixture", {"data": 2, "expert": 2}, False),
    ],
    ids=["one_rank-mixture", "one_rank-compiled", "several_ranks-compiled", "several_ranks-mixture"],
)
def test_muon_with_full_sharding(model, layout, compiled, device):
    assert_follows_the_cpu(device, model, layout | {"shard": "full"}, ["fp32", "bf16"], compiled, "muon")


def test_one_rank_in_fp16_eager(device):
    assert_follows_the_cpu(device, "gpt2", {}, ["fp16"], False)


@COMPILING
def test_one_rank_in_fp8(compiled, device):
    needs(device, capability=(8, 9))
    config = small_config(MODELS["llama"], train={"precision": "fp8", "compile": compiled})
    (ours,), exact = observe_all([config], on_gpus=device.type == "cuda"), on_the_cpu("llama")
    assert ours.losses == pytest.approx(exact.losses, rel=2**-6)
    for key, expected in exact.gradients[0].items():
        assert (ours.gradients[0][key] - expected).norm() < 3 * 2**-3 * expected.norm(), key  # e5m2 rounds by an eighth


@pytest.mark.parametrize(
    ("model", "layout", "compiled"),
    [
        ("gpt2", {"data": 2}, False),
        ("llama", {"data": 2}, True),
        ("gpt2", {"tensor": 2}, False),
        ("llama", SEQUENCE, True),
        ("gpt2", {"pipeline": 2}, True),
        ("retro", INTERLEAVED, False),
        ("llama", {"context": 2}, False),
        ("mixture", {"expert": 2, "data": 2}, False),
        ("gpt2", {"pipeline": 2, "data": 2}, False),
        ("mixture", SEQUENCE | INTERLEAVED | {"expert": 2, "data": 2}, False),
    ],
    ids=lambda value: ["eager", "compiled"][value] if isinstance(value, bool) else name(value),
)
def test_several_ranks_in_fp32_and_bf16(model, layout, compiled, device):
    assert_follows_the_cpu(device, model, layout, ["fp32", "bf16"], compiled)


@COMPILING
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resume_is_exact(ranks, compiled, device, train):
    needs(device, ranks)
    settings = ["train.precision=bf16", "train.deterministic=true", f"train.compile={compiled}", "model.num_layers=2"]
    settings += [f"parallel.data={ranks}", "model.hidden_dropout=0.1", "model.reset_attention_mask=true"]
    settings.append(FOUR_MICRO_BATCHES)
    train("whole", *settings)
    train("halves", *settings, "train.stop_at=3")
    train("halves", *settings)
    assert column("halves") == column("whole")
    assert_identical(stored_tensors("halves", 6), stored_tensors("whole", 6))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_two_ranks_have_the_bits_of_one(optimizer, device, train):
    needs(device, 2)
    settings = ["train.precision=bf16", "train.deterministic=true", "model.num_layers=2"]
    settings += [f"optim.name={optimizer}", "model.hidden_dropout=0.1", "model.attention_dropout=0.1"]
    settings.append(FOUR_MICRO_BATCHES)
    train("one", *settings, "parallel.data=1")
    train("moved", *settings, "parallel.data=2", "train.stop_at=3")
    train("moved", *settings, "parallel.data=1", "parallel.pipeline=2")
    assert column("moved", "fingerprint") == column("one", "fingerprint")
