"""The commands for a GPU, run through on the CPU."""

import os
import re
from pathlib import Path

import pytest

from tests.support import ROOT, python

PYTEST = ["-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", "tests/gpu"]


@pytest.mark.slow
def test_without_a_gpu_its_tests_fail():
    result = python(*PYTEST, "--device=cuda", cwd=ROOT)
    assert result.code != 0
    assert "sees no GPU" in result.err


@pytest.mark.slow
def test_the_gpu_tests_run_through():
    result = python(*PYTEST, "--device=cpu", "-k", "not compiled and not several_ranks", cwd=ROOT)
    assert result.code == 0, result.out
    assert re.search(r"\d\d passed, \d+ skipped, \d+ deselected", result.out)


def benchmark(*arguments, **variables):
    options = {"executable": os.environ["PEERS_PYTHON"], "cwd": ROOT, "env": os.environ | variables}
    result = python("-m", "benchmarks.step", "--toy", *arguments, **options)
    assert result.code == 0, result.out + result.err
    return result.out


@pytest.mark.peers
def test_the_gpu_benchmark_runs_through():
    entries = "--only", "shardwright", "OLMo-core", "shardwright, fp8"  # OLMo-core's fp8 needs a GPU
    out = benchmark("gpt2-124m", "olmo2-1b", "--turns=1", *entries, TORCHDYNAMO_DISABLE="1")  # compiling takes minutes
    timed = re.findall(r"\n(.*?) +[\d,]+ +[\d,]+ to .* ×", out)
    assert timed == ["shardwright"] * 2 + [
        "OLMo-core",
        "shardwright, fp8",
    ]


@pytest.mark.peers
@pytest.mark.parametrize(("peer", "torch"), [("OLMo-core", ".cuda"), ("torchtitan", ".cuda-newest")])
def test_the_ledger_finds_all_of_a_peers_matmuls_and_gradients(peer, torch):
    """The toy is one layer of Llama 8B, in two micro-batches. OLMo-core runs on the torch of the GPU kit."""
    out = benchmark("llama-8b", "--kernels", "--only", peer, PYTHONPATH=str(ROOT / torch))
    table, layer = 128256 * 4096, 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    flops = float(re.search(r"\nall matmuls .* ([\d.]+) +[\d.]+ +\d+%", out)[1]) * 1e12
    assert flops == pytest.approx(6 * (table + layer) * 4 * 4096, rel=0.01)
    sent = float(re.search(r"\nreduce-scatter +\d+ +([\d.]+)", out)[1]) * 1e9
    assert sent == pytest.approx(2 * 4 * (2 * table + layer) * 7 / 8, rel=0.01)


@pytest.mark.versions
def test_the_kit_runs_on_its_own_and_keeps_what_it_has_when_time_runs_out(tmp_path):
    kit, interpreter = tmp_path / "kit", os.environ["OTHER_PYTHON"]
    assert python("-m", "benchmarks.kit.pack", kit, cwd=ROOT).code == 0
    assert sum(path.lstat().st_size for path in kit.rglob("*")) < 40 << 20

    # A machine without the kit's packages, and without this project.
    lacking = re.compile(
        "megatron|hydra|omegaconf|antlr4|webdataset|braceexpand|backports|torchao|wandb|.*shardwright"
        "|requests|urllib3|charset|dill|pandas"
    )
    assert python("-m", "venv", "--without-pip", tmp_path / "machine", executable=interpreter).code == 0
    packages = next(tmp_path.glob("machine/lib/*/site-packages"))
    for path in next(Path(interpreter).parents[1].glob("lib/*/site-packages")).iterdir():
        if not lacking.match(path.name):
            (packages / path.name).symlink_to(path)
    machine = os.environ | {"PYTHON": str(tmp_path / "machine/bin/python"), "TORCHDYNAMO_DISABLE": "1"}

    def run(*arguments):
        return python("--cpu", *arguments, executable=kit / "run", cwd=tmp_path, env=machine)

    assert run("--only", "fp8", "--seconds=1500").code == 0
    assert re.search(r"shardwright, fp8 +[\d,]+ ", (kit / "results/benchmark.txt").read_text())
    assert run("--only", "OLMo-core", "--seconds=1500").code == 0
    assert re.search(r"\nOLMo-core +[\d,]+ ", (kit / "results/benchmark.txt").read_text())
    assert "aten::mm" in (kit / "results/profiles.txt").read_text()
    assert run("--seconds=30").code == 1
    summary = (kit / "results/summary.txt").read_text().splitlines()
    assert (len(summary), "cut short" in summary[2], "not reached" in summary[-1]) == (7, True, True)
