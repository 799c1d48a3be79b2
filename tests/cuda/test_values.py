"""`tools/verify.py --cuda` on the emulated GPU: sound steps pass, and planted faults fail."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from shardwright.kernels import flex, native, table
from shardwright.models.block import Block
from shardwright.optim.optimizer import ShardedOptimizer
from shardwright.tools import verify
from shardwright.verify import cuda
from shardwright.verify.cuda_steps import take_cuda_steps

pytestmark = pytest.mark.cuda
EXPERTS = "parallel.expert=2 parallel.data=2 model.activations_checkpoint_granularity=pointwise"
WINDOW = "train.seq_length=4096 model.sliding_window=1024"
ONE_STAGE = "parallel.pipeline=1 train.seq_length=128"
ONLY_NEWEST = [pytest.mark.newest, pytest.mark.long]  # CI has no time for these on the oldest torch too.


@pytest.mark.parametrize(
    ("arguments", "kernel"),
    [
        pytest.param("+exp=tiny_retro", "SDPA", id="RETRO", marks=pytest.mark.long),
        pytest.param("+exp=llama_1b", "flex attention", id="documents", marks=ONLY_NEWEST),
        pytest.param(f"+exp=tiny {WINDOW}", "flex attention", id="window"),
        pytest.param("+exp=gpt2_124m train.seq_length=128", "SDPA", id="dense"),
        pytest.param("+exp=tiny_moe", "grouped matmul", id="MoE"),
        pytest.param(
            f"+exp=tiny_moe train.precision=fp8 {EXPERTS}",
            "fp8 matmul, fp8 grouped matmul,",
            id="fp8",
            marks=pytest.mark.newest,
        ),
        pytest.param("+exp=tiny_hybrid model.reset_attention_mask=true", "elta", id="hybrid", marks=ONLY_NEWEST),
        pytest.param("+exp=tiny parallel.data=2 parallel.shard=full optim.name=muon", "Muon", id="FSDP"),
        pytest.param(
            f"+exp=qwen3_30b {ONE_STAGE}", "grouped matmul", id="expert parallelism", marks=pytest.mark.newest
        ),
    ],
)
def test_a_sound_step_passes(call, arguments, kernel):
    result = call(verify.main, "--cuda", *arguments.split())
    assert (result.code, result.err) == (0, ""), result.out
    ranks = 2 if "parallel" in arguments else 1
    assert re.search(rf"Layout +{ranks} × emulated h100: .*; (bf16|fp8), compiled", result.out)
    assert "no GPU runs this" in result.out
    assert kernel in re.search("Kernels .*", result.out)[0]
    assert "gradients match one process" in result.out


def test_the_loss_of_distillation_and_the_adapters_of_experts_pass(call, trained):
    trained("teacher", "train.steps=1")
    small = "+exp=tiny_moe", "train.seq_length=64", "plugins=[tests.cuda.taught_adapters]", "recipe=taught_adapters"
    result = call(verify.main, "--cuda", *small, "+recipe_options.teacher=teacher", "parallel.expert=2")
    assert (result.code, result.err) == (0, ""), result.out


def planted(fault, world, config):
    fault()
    return take_cuda_steps(world, config)


def with_whole_tiles_across_documents():
    """Only the list of tiles is wrong. The mask that partial tiles ask is sound."""
    sound = flex.block_mask

    def block_mask(length, nearest, farthest, documents, device, query_tile):
        mask = sound(length, nearest, farthest, None, device)
        mask.mask_mod = sound(length, nearest, farthest, documents, device).mask_mod
        return mask

    flex.block_mask = block_mask


def with_a_weight_gradient_that_overwrites():
    table._BY_NAME["cuBLAS gradient accumulation"] = lambda total, a, b, _: native.add_matmul(total, a, b, True)


def with_offsets_one_row_late():
    grouped_mm = native.F.grouped_mm

    def late(x, weights, offs):
        return grouped_mm(x, weights, offs=(offs + 1).clamp(max=offs[-1]))

    native.F = SimpleNamespace(**vars(native.F) | {"grouped_mm": late})


@pytest.mark.parametrize(
    ("fault", "arguments"),
    [
        (with_whole_tiles_across_documents, "+exp=llama_1b train.seq_length=256"),
        (with_a_weight_gradient_that_overwrites, "+exp=tiny"),
        (with_offsets_one_row_late, "+exp=tiny_moe"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_fails(call, monkeypatch, fault, arguments):
    monkeypatch.setattr(cuda, "_in_rank", partial(planted, fault))
    result = call(verify.main, "--cuda", *arguments.split())
    assert result.code == 1
    assert "differ from one process's in step 1" in result.err


def without_weight_decay():
    adamw = torch.optim.AdamW.step

    def step(self):
        for group in self.param_groups:
            group["weight_decay"] = 0
        adamw(self)

    torch.optim.AdamW.step = step


def with_stale_bf16_weights():
    step = ShardedOptimizer.step

    def step_without_copies(self, *arguments):
        self._model_slices = {}
        step(self, *arguments)

    ShardedOptimizer.step = step_without_copies


@pytest.mark.parametrize(
    ("fault", "worst"),
    [(without_weight_decay, "the change of"), (with_stale_bf16_weights, "the model's copy of")],
    ids=["decay", "stale"],
)
def test_a_fault_in_the_update_fails_however_small_the_learning_rate(call, monkeypatch, fault, worst):
    monkeypatch.setattr(cuda, "_in_rank", partial(planted, fault))
    result = call(verify.main, "--cuda", "+exp=tiny", "train.compile=false", "optim.lr=1e-4")
    assert result.code == 1
    assert worst in result.out.rpartition("The worst are:")[2].splitlines()[1]


def test_muon_passes_in_fp16_on_ranks_that_have_hundreds_of_tensors(call):
    arguments = "train.precision=fp16", "optim.name=muon", "parallel.tensor=2", "train.compile=false"
    result = call(verify.main, "--cuda", "+exp=tiny_deepseek", *arguments)
    assert (result.code, result.err) == (0, ""), result.out


def with_an_operator_that_only_cuda_has():
    compute = Block.compute

    def with_it(self, x, *inputs):
        gates, cell = x.new_zeros(2, 8), x.new_zeros(2, 2)
        return compute(self, x + torch.ops.aten._thnn_fused_lstm_cell(gates, gates, cell)[0].sum(), *inputs)

    Block.compute = with_it


def test_an_operator_that_the_emulation_lacks_is_named_and_is_no_pass(call, monkeypatch):
    monkeypatch.setattr(cuda, "_in_rank", partial(planted, with_an_operator_that_only_cuda_has))
    result = call(verify.main, "--cuda", "+exp=tiny", "train.compile=false")
    assert result.code == 1
    assert result.err.startswith("error: the emulation lacks the operator aten._thnn_fused_lstm_cell")
    assert "match" not in result.out
