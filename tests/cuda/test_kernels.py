"""The kernels through PyTorch's real CUDA dispatch and compiler, on the mock. That shows crashes, and no values."""

import os
import re
import shlex
import sys
import threading
from importlib.metadata import version

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.distributed.run import get_args_parser

from shardwright.kernels.table import TABLE
from shardwright.models.ffn.moe.sinkhorn import sinkhorn
from shardwright.parallel.world import join
from shardwright.training.trainer import Trainer
from shardwright.verify.rehearsal.timeline import price_of
from tests.kernels.cases import CASES, COMPILED, results
from tests.kernels.test_apex import stand_in_modules
from tests.launch.test_plan import H100S
from tests.models.test_computation import Operators
from tests.observe import assert_parity, observe, share_of_batch
from tests.options import MIXTRAL, RETRO
from tests.support import GPT2, LLAMA, ROOT, small_config

pytestmark = pytest.mark.cuda
# The mock cannot launch the first. The others run with values in test_emulation.py.
ELSEWHERE = "FlashAttention 4", "fla's Gated DeltaNet", "fla's KDA"
BF16 = {"precision": "bf16", "micro_batch_size": 8}


def test_these_run_on_the_oldest_torch_that_we_support():
    assert f'"torch>={version("torch")},' in (ROOT / "pyproject.toml").read_text()
    assert torch.version.cuda


@pytest.mark.newest
def test_the_mock_runs_the_torch_of_these_tests(h100):
    assert h100.call(version, "torch") == version("torch")


def every_kernel():
    sys.modules.update(stand_in_modules())
    outcomes = {}
    for kernel, case in CASES.items():
        if kernel in ELSEWHERE:
            continue
        try:
            for dtype in case.dtypes:
                outcomes[kernel] = set(results(kernel, dtype, "cuda"))
            if kernel in COMPILED:
                results(kernel, torch.bfloat16, "cuda", compiled=True)
        except Exception as error:
            outcomes[kernel] = repr(error)
    return outcomes


@pytest.mark.newest
def test_every_entry_of_the_table_runs_forward_and_backward_compiled_and_not(h100):
    expected = {
        entry.name: {"result", *(CASES[entry.name].shapes if entry.name in COMPILED else ())}
        for entry in TABLE
        if entry.name not in ELSEWHERE
    }
    assert h100.call(every_kernel) == expected


def in_a_step(watch, config):
    os.environ["RANK"] = "0"
    with join(config.parallel, backend="fake") as world:
        trainer = Trainer(world, config, end_id=0)
        return watch(trainer, lambda: trainer.compute_gradients(1, share_of_batch(world, config, 1)))


def attention_operators(trainer, step):
    with Operators() as seen:
        step()
    names = (name for name, _ in seen.calls if "attention" in name or name == "bmm")  # which explicit scores need
    return {re.sub("_scaled_dot_product_|_attention.*", "", name) for name in names}


def generated_code(trainer, step):
    return "".join(run_and_get_code(step)[1])


def test_masked_attention_has_a_fused_kernel_other_than_cudnns(h100):
    retro = small_config(LLAMA | RETRO | {"kv_channels": 64}, train=BF16)
    assert h100.call(in_a_step, attention_operators, retro) == {"cudnn", "efficient"}


def test_attention_dropout_is_inside_flex_attention_and_draws_from_no_generator(h100):
    options = {"attention_dropout": 0.1, "hidden_dropout": 0.1, "activations_checkpoint_granularity": "selective"}
    config = small_config(GPT2 | options | {"num_layers": 1}, train=BF16 | {"compile": True, "deterministic": True})
    code = h100.call(in_a_step, generated_code, config)
    assert "flex_attention" in code
    assert not re.search(r"extern_kernels\.bmm|aten\._scaled_dot_product|rng_state|tl\.rand", code)


def threads_of_the_backward_pass(trainer, step):
    threads = set()
    trainer.pipeline.stages[0].embedding.positions.register_hook(lambda _: threads.add(threading.current_thread().name))
    step()
    return threads


def test_the_backward_pass_runs_in_the_thread_that_the_watchdog_reads(h100):
    assert h100.call(in_a_step, threads_of_the_backward_pass, small_config(train=BF16)) == {"MainThread"}


def waits_of_sinkhorn():
    from shardwright.verify.rehearsal.ledger import Ledger  # It needs Triton, which collecting this file must not.

    logits, ledger, rounds = torch.zeros(64, 8, device="cuda"), Ledger(H100S), Operators()
    with rounds, ledger.recording():
        sinkhorn(logits)
    return price_of(ledger.entries, 0).waits, len(rounds.dtypes("logsumexp"))


def test_sinkhorn_waits_once_for_many_rounds(h100):
    assert h100.call(waits_of_sinkhorn) == (1, 16)


def test_its_torchrun_takes_the_documented_command():
    command = re.search(r"^(?:\w+=\S+ )*torchrun (.*?)(?<!\\)\n", (ROOT / "docs/clusters.md").read_text(), re.M | re.S)
    parsed = get_args_parser().parse_args(shlex.split(command[1].replace("\\\n", "")))
    assert (parsed.module, parsed.training_script, parsed.training_script_args[0]) == (True, "shardwright", "train")


def test_its_compiler_keeps_the_gradients_that_go_to_the_buffers():
    """On CPU ranks, which have values."""
    model = LLAMA | MIXTRAL | {"num_layers": 2, "moe_frequency": 2, "bias": True}
    compiled = small_config(model, {"tensor": 2, "sequence": True}, {"compile": True})
    assert_parity(observe(compiled), observe(small_config(model)))
