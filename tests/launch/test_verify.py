import re
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from shardwright.errors import UserError
from shardwright.launch.checks import check
from shardwright.launch.local import run_ranks
from shardwright.models import attention, block
from shardwright.models.spec import model_spec
from shardwright.parallel.layers import replicated
from shardwright.tools import verify
from shardwright.training.balance import Balance
from shardwright.verify import command as verifying
from shardwright.verify.shrink import FOR_CUDA, MOST_RANKS, shrink
from tests.launch.test_plan import composed
from tests.optim.test_muon import with_query_key_and_value_as_one
from tests.options import COMPUTATION, EMBEDDING, FUNCTION
from tests.parallel.test_experts import without_the_sum_of_partial_gradients
from tests.parallel.test_parity import without_data_reduction, without_sequence_reduction, without_tied_reduction
from tests.support import small_config

SMALL = ["model.hidden_size=32", "model.ffn_hidden_size=48", "model.num_layers=2", "train.seq_length=16"]
MIXTURE = ["+exp=tiny_moe", *SMALL]
SEQUENCE = ["parallel.tensor=2", "parallel.sequence=true"]


@pytest.mark.parametrize(
    "layout",
    [
        SEQUENCE,
        ["parallel.pipeline=2"],
        ["parallel.expert=2"],
        ["parallel.expert=2", "parallel.data=4"],
        ["parallel.context=2", "model.reset_attention_mask=true", "model.hidden_dropout=0.5", "train.precision=bf16"],
        ["parallel.context=2", "parallel.tensor=2", "optim.name=muon"],
        ["parallel.shard=full", "parallel.shard_size=2", "optim.name=muon"],
        ["parallel.expert=2", "parallel.tensor=2", "parallel.pipeline=2"],
    ],
    ids=" ".join,
)
def test_a_sound_layout_passes_and_nothing_is_written(call, layout):
    result = call(verify.main, *MIXTURE, *layout)
    assert (result.code, result.err) == (0, "")
    assert "The loss and all 16 gradients match one process" in result.out
    assert list(Path().iterdir()) == []


def test_a_model_for_a_cluster_is_shrunk_and_needs_no_data(call):
    result = call(verify.main, "+exp=mixtral_8x7b", "parallel.virtual_pipeline=2")
    assert (result.code, result.err) == (0, "")
    assert "8 × CPU rank: data 2 with expert 2, tensor 2 with sequence, pipeline 2 interleaved 2" in result.out
    assert "model.hidden_size=64" in result.out


def test_each_stage_that_computes_otherwise_is_compared(call, monkeypatch):
    bases = []

    def recording(layout, work, config, on_gpus):
        bases.append(config.model.rotary_base)
        return run_ranks(layout, work, config)

    monkeypatch.setattr(verifying, "run_ranks", recording)
    changes = ["name:first", "optim:{lr:1e-4}", "model:{rotary_base:70}", "train:{global_batch_size:64}"]
    stages = f"stages=[{','.join('{steps:9,' + change + '}' for change in changes)}]"
    result = call(verify.main, *MIXTURE, "model.rotary_base=50", stages, "parallel.tensor=2")
    assert (result.code, result.err, bases) == (0, "", [50, 50, 70, 70])
    named = ["stage 1 (first)", "stage 3", "stage 4 shrinks to the same config as stage 3"]
    assert re.findall("Run +(.*)", result.out) == named


def after(fault, work, world, config):
    if config.parallel.world_size > 1 or fault is with_a_new_layer:
        fault()
    return work(world, config)


def run_with_fault(fault, layout, work, config, on_gpus):
    return run_ranks(layout, partial(after, fault, work), config)


def with_a_new_layer():
    """Plant a gain that all heads share, without declaring that each rank uses it on different heads."""
    build = attention.SelfAttention.__init__

    def build_with_gain(self, config, *arguments):
        build(self, config, *arguments)
        self.gain = replicated(config, 1, init=1)
        self.proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * self.gain)

    attention.SelfAttention.__init__ = build_with_gain


def with_a_gradient_that_is_not_a_number():
    forward = block.Block.forward
    block.Block.forward = lambda self, x, *inputs: forward(self, x + torch.sqrt(0 * x), *inputs)


@pytest.mark.parametrize(
    ("fault", "layout", "worst"),
    [
        (without_data_reduction, ["parallel.data=2"], "decoder.layers"),
        (without_sequence_reduction, SEQUENCE, "norm.weight"),
        (without_tied_reduction, ["parallel.pipeline=2"], "embedding.words.weight"),
        (without_the_sum_of_partial_gradients, ["parallel.tensor=2"], "router.weight"),
        (with_a_new_layer, ["parallel.tensor=2"], "attention.gain"),
        (with_a_gradient_that_is_not_a_number, ["parallel.data=2"], "inf × what is allowed"),
    ],
)
def test_a_missing_reduction_fails_and_is_named(call, monkeypatch, fault, layout, worst):
    monkeypatch.setattr(verifying, "run_ranks", partial(run_with_fault, fault))
    result = call(verify.main, *MIXTURE, *layout)
    assert result.code == 1
    assert "differ from one process's in step 1" in result.err
    assert worst in result.out.partition("The worst are:")[2]


def without_the_bias_update():
    Balance.update_biases = lambda self, statistics: None


def test_a_routers_bias_is_compared_too(call, monkeypatch):
    assert call(verify.main, *MIXTURE, "moe=deepseek", "parallel.expert=2").code == 0
    monkeypatch.setattr(verifying, "run_ranks", partial(run_with_fault, without_the_bias_update))
    result = call(verify.main, *MIXTURE, "moe=deepseek", "parallel.expert=2")
    assert result.code == 1
    assert "the change of decoder.layers.0.mlp.router.expert_bias" in result.out


def test_so_is_the_update(call, monkeypatch):
    monkeypatch.setattr(verifying, "run_ranks", partial(run_with_fault, with_query_key_and_value_as_one))
    result = call(verify.main, *MIXTURE, "optim.name=muon", "parallel.data=2")
    assert result.code == 1
    assert "the change of decoder.layers.0.attention.qkv.weight" in result.out


def test_groups_are_checked_on_the_model_before_it_loses_layers(call):
    last_layer = "optim.groups=[{pattern:*,freeze:true},{pattern:decoder.layers.15.*,freeze:false}]"
    assert "optim.groups=null" in call(verify.main, "+exp=llama_1b", last_layer).out
    assert "matches no parameter" in call(verify.main, "+exp=llama_1b", last_layer.replace("15", "16")).err


def test_it_does_not_pass_for_kernels_that_it_cannot_run(call):
    assert "needs NVIDIA Apex" in call(verify.main, "train.kernels=apex").err


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 8), (2, 8), (4, 4), (8, 8), (64, 64)])
def test_a_layout_shrinks_to_the_gpus_where_it_can(gpus, ranks):
    config = small_config({"num_moe_experts": 8}, {"pipeline": 4, "expert": 8, "data": 16})
    assert shrink(config, gpus).parallel.world_size == ranks


@pytest.mark.parametrize(("experiment", "head_size"), [("llama_1b", 64), ("qwen3_30b", 128), ("gpt2_124m", 64)])
def test_for_the_cuda_step_the_heads_keep_their_size(call, experiment, head_size):
    small = shrink(composed(call, [f"+exp={experiment}"]), limits=FOR_CUDA)
    check(small)
    assert (small.model.head_size, small.train.seq_length) == (head_size, 512)


def test_the_users_own_config_is_checked_before_it_is_shrunk(call):
    assert "parallel.tensor=3 must divide" in call(verify.main, "+exp=llama_8b", "parallel.tensor=3").err
    assert "usage: verify" in call(verify.main, "--help").out


sizes = st.sampled_from([1, 1, 2, 3, 4, 8])
picks = st.tuples(*map(st.sampled_from, (FUNCTION | COMPUTATION | EMBEDDING | {"layers": [{}]}).values()))


@given(picks, sizes, sizes, st.sampled_from([1, 2]), sizes, sizes, sizes, st.booleans(), st.sampled_from([0, 1, 2]))
def test_a_valid_config_shrinks_to_a_valid_one_with_the_same_kinds_of_split(
    picks, tensor, pipeline, virtual, context, expert, replicas, sequence, groups
):
    options = {key: value for pick in picks for key, value in pick.items()}
    is_mixture = "num_moe_experts" in options
    options |= {"num_layers": 48, "hidden_size": 9216, "ffn_hidden_size": 4608, "num_attention_heads": 576}
    options |= {"num_query_groups": 24, "decoder_attn_mask_type": "causal", "megatron_legacy": False, "precision": None}
    options |= {"num_moe_experts": 24, "moe_ffn_hidden_size": 48} if is_mixture else {}
    layout = {"tensor": tensor, "pipeline": pipeline, "context": context, "expert": expert if is_mixture else 1}
    layout |= {"virtual_pipeline": virtual if pipeline > 1 else 1, "sequence": sequence and tensor > 1}
    layout["data"] = layout["expert"] * replicas
    sharding = {"shard": "full", "shard_size": layout["data"] * context // groups or 1} if groups else {}
    config = small_config(options, layout | sharding, {"seq_length": 4608, "global_batch_size": 9216})
    try:
        check(config)
    except UserError:
        assume(False)
    small = shrink(config)
    check(small)
    assert small.parallel.world_size <= MOST_RANKS
    assert small.model.hidden_size <= 512
    assert all((getattr(small.parallel, key) > 1) == (size > 1) for key, size in layout.items() if key != "data")
    assert (small.parallel.data > 1) == (layout["data"] > 1)
    assert bool(model_spec(small.model).moe_layers) == is_mixture
    assert small.parallel.shard == config.parallel.shard
    assert len({compared.parallel.shards() < compared.parallel.replicas() for compared in (small, config)}) == 1
