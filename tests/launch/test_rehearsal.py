"""What a rehearsal and `verify --cuda` refuse before they need a CUDA build of torch. tests/cuda has the rest."""

import pytest

from shardwright.tools import verify
from shardwright.verify.mock import gpu as mock


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rehearse +exp=llama_8b parallel.tensor=3", "parallel.tensor=3 must divide"),
        ("--rehearse +exp=llama_8b parallel.data=4 --gpus 16", "needs 8"),
        ("--rehearse +exp=llama_8b train.precision=fp8 --device a100", "set train.precision=bf16"),
        ("--rehearse +exp=llama_8b --devcie a100", "no option --devcie"),
        ("+exp=llama_8b --device a100", "--device has no effect without --rehearse or --cuda"),
        ("--cuda +exp=llama_8b --gpus 8", "--gpus has no effect without --rehearse"),
        ("--cuda --rehearse +exp=tiny", "not allowed with argument --cuda"),
        ("--cuda +exp=llama_8b parallel.tensor=3", "parallel.tensor=3 must divide"),
        ("--cuda +exp=tiny train.precision=fp8 --device a100", "set train.precision=bf16"),
        ("--cuda +exp=tiny train.kernels=flash4", "FlashAttention 4's kernels cannot be emulated"),
        ("--cuda +exp=tiny train.kernels=apex", "Apex's kernels cannot be emulated"),
    ],
)
def test_a_mistake_gets_one_message(call, arguments, message):
    result = call(verify.main, *arguments.split())
    assert (bool(result.code), result.out) == (True, "")
    assert message in result.err


def test_without_a_cuda_build_or_a_compiler_it_says_how_to_get_one(call, monkeypatch, tmp_path):
    monkeypatch.setattr(mock, "find_spec", lambda name: None)
    monkeypatch.setattr(mock, "CHECKOUT_TORCH", tmp_path)
    assert "make cuda-torch" in call(verify.main, "--rehearse", "+exp=tiny").err
    assert "make cuda-torch" in call(verify.main, "--cuda", "+exp=tiny").err
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/lib/libtorch_cuda.so").touch()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "apt-get install gcc" in call(verify.main, "--rehearse", "+exp=tiny").err
