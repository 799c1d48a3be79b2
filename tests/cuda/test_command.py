"""`tools/verify.py --rehearse`, as a user meets it."""

import os
import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch

from shardwright.models.block import Block
from shardwright.tools import verify
from shardwright.verify.rehearsal import command
from shardwright.verify.rehearsal.command import _in_child
from tests.support import ROOT

pytestmark = pytest.mark.cuda
EAGER = "train.compile=false"


def rehearse(call, *arguments):
    return call(verify.main, "--rehearse", *arguments)


@pytest.fixture
def shared_mock(monkeypatch, h100):
    """Have the command use the shared mock in place of a new one, in which nothing has been compiled."""
    monkeypatch.setattr(command, "mock_gpu", lambda *_: nullcontext(h100))


@pytest.mark.newest
def test_it_reports_each_stage_and_leaves_no_trace_of_the_mock(call, monkeypatch, tmp_path):
    monkeypatch.delenv("TORCHINDUCTOR_FORCE_FILTER_REDUCTION_CONFIGS")  # with all the tuning that a user gets
    for name in ("TMPDIR", "HOME", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    before = dict(os.environ)
    result = rehearse(call, "+exp=tiny_moe", "parallel.pipeline=2", "parallel.data=2", "--device", "b200")
    assert (result.code, result.err) == (0, "")
    assert "4 × mock b200" in result.out
    assert "grouped matmul (idle experts masked)" in result.out
    rows = [line.split() for line in result.out.splitlines() if re.match(r" +\d", line)]
    assert [(row[:2], row[-2:]) for row in rows] == [(["0", "0"], ["1", "0"]), (["1", "2"], ["2", "0"])]
    assert re.search(r"Speed +modelled, not measured: [\d,]+ tokens/s a GPU", result.out)
    assert re.search(r"\nsend and receive +\d+ .*%\n", result.out)
    assert list(tmp_path.iterdir()) == []
    assert {key for key, _ in os.environ.items() ^ before.items()} <= {"HYDRA_FULL_ERROR", "GOMP_SPINCOUNT"}
    assert "shardwright-mock" not in Path("/proc/self/maps").read_text()


def test_a_run_that_does_not_fit_is_refused_with_a_setting_that_works(call):
    arguments = ["+exp=llama_1b", "train.micro_batch_size=16", EAGER, "--device", "l40s"]
    result = rehearse(call, *arguments)
    assert result.code == 1
    assert "rank 0 would run out of memory" in result.err
    assert rehearse(call, *arguments, *result.err.partition("It fits with")[2].split()).code == 0


def test_a_later_stage_that_does_not_fit_is_refused(call, shared_mock):
    stages = "stages=[{steps:10},{name:long,steps:10,train:{seq_length:16384,micro_batch_size:8}}]"
    result = rehearse(call, "+exp=tiny", "model.num_layers=1", EAGER, stages, "--gpus", 1, "--memory", 0.5)
    short, long = (float(row.split()[2]) for row in re.findall(r"\n +0 .*", result.out))
    assert short < 0.45 < long
    assert result.code == 1
    assert "rank 0 in the run's stage 2 (long) would run out of memory" in result.err
    assert "It fits with stages.1.train.micro_batch_size=1" in result.err


def test_it_builds_no_model_where_the_mock_does_not_load(call, monkeypatch, tmp_path):
    (tmp_path / "a b").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "a b"))
    assert "Set TMPDIR" in rehearse(call, "+exp=tiny").err


def test_packed_examples_and_a_plugin_compile_and_never_stall(call, monkeypatch, shared_mock):
    monkeypatch.syspath_prepend(ROOT)
    plugin = ["plugins=[examples.gated_attention]", "model.attention=gated"]
    result = rehearse(call, "+exp=tiny_moe", "recipe=finetune", *plugin, "model.num_layers=2", "parallel.data=2")
    assert (result.code, result.err) == (0, "")
    assert "flex attention" in result.out
    assert re.search(r"\n +0 .*", result.out)[0].split()[-2:] == ["2", "0"]  # a block and the loss, and no recompile


def with_item(x):
    return x * x.max().item()


def with_a_cpu_tensor(x):
    return x + torch.ones(x.shape[-1], dtype=x.dtype)


def with_a_cpu_scalar(x):
    return x * torch.rand(())


def with_a_copy_from_the_cpu(x):
    return x + torch.ones(x.shape[-1]).to(x)


@torch.library.custom_op("planted::with_a_wrong_shape", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(lambda x: x.new_empty(7))


def with_a_crash_in_the_compiler(x):
    return x + opaque(x.detach())


def planted(fault, *arguments):
    compute = Block.compute
    Block.compute = lambda self, x, *inputs: compute(self, fault(x), *inputs)
    return _in_child(*arguments)


@pytest.mark.parametrize(
    ("fault", "settings", "message"),
    [
        (with_item, [], r"waits for the GPU in every micro-batch, at \S+test_command.py:\d+: .*\.item\(\)"),
        (with_a_cpu_tensor, [], r"cannot run .*(?s:.*)device(?s:.*)at \S+test_command.py:\d+: .*torch.ones"),
        (with_a_cpu_scalar, [], r"a tensor on the CPU, at \S+test_command.py:\d+: .*torch.rand"),
        (with_a_copy_from_the_cpu, [EAGER], r"waits for the GPU in every micro-batch, at \S+test_command.py"),
        (with_a_crash_in_the_compiler, [], "Its step runs with train.compile=false"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_in_a_block_is_named(call, monkeypatch, shared_mock, fault, settings, message):
    monkeypatch.setattr(command, "_in_child", partial(planted, fault))
    result = rehearse(call, "+exp=tiny", "model.num_layers=1", *settings)
    assert result.code == 1
    assert result.err.startswith("error: rank 0 ")
    assert re.search(message, result.err), result.err


def test_counts_from_a_few_micro_batches_are_those_of_the_whole_step(call, shared_mock):
    """Two are run whole, and from three on they are extrapolated."""

    def counts(micro_batches):
        batch = ["parallel.data=1", "train.micro_batch_size=1", f"train.global_batch_size={micro_batches}"]
        out = rehearse(call, "+exp=tiny", "parallel.tensor=2", EAGER, *batch).out
        return torch.tensor([int(cell.replace(",", "")) for cell in re.search(r"\n +0 .*", out)[0].split()[3:6]])

    one, two, five = map(counts, (1, 2, 5))
    assert five.tolist() == (one + 4 * (two - one)).tolist()
    # Four all-reduces in each of four blocks; one for the embedding, and three for the loss.
    assert (two - one)[1:].tolist() == [4 * 4 + 4, 0]
