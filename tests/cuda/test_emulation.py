"""The emulated GPU itself, against values that are known."""

import ctypes
import os

import pytest
import torch

from shardwright.conf.schema import ParallelConfig
from shardwright.devices import DEVICES
from shardwright.errors import UserError
from shardwright.training.kernel_check import errors_of
from shardwright.verify.emulation.launch import run_emulated_ranks
from shardwright.verify.mock.gpu import mock_gpu
from tests.kernels.cases import CASES, KERNELS, assert_matches_its_definition

pytestmark = [pytest.mark.cuda, pytest.mark.newest]


def emulated(work, device="h100"):
    with mock_gpu(device, DEVICES[device]) as mock:
        return run_emulated_ranks(mock, ParallelConfig(data=1), work)[0]


def small_cases(world):
    def compiled(function, *values):
        return torch.compile(function)(torch.tensor(values, device="cuda")).float().tolist()

    def message_of(function, *values):
        with pytest.raises(UserError) as error:
            compiled(function, *values)
        return str(error.value)

    return {
        "e4m3": compiled(lambda x: (x + 0).to(torch.float8_e4m3fn), 1.97, 0.97, 1.0625, 1.1875, -0.24),
        "e5m2": compiled(lambda x: (x + 0).to(torch.float8_e5m2), 1.9, 0.95, 1.125),
        "bf16": compiled(lambda x: (x + 0).bfloat16(), 1 + 3 * 2**-9, 1 + 2**-8),
        "constants": compiled(lambda x: x * (torch.ones_like(x) * 2 + 1), 5.0, 7.0),
        "reductions": compiled(lambda x: torch.stack([x.max(), x.argmax(), x.var()]), *[1.0] * 15, 5.0),
        "by value": torch.tensor([0, 3, 0, 4], device="cuda").nonzero().tolist(),
        "new memory": torch.empty(1 << 20, device="cuda").isnan().all().item(),
        "lacking": message_of(torch.special.i0, 1.0),
    }


def test_it_rounds_folds_and_reduces_as_a_gpu_does():
    outcomes = emulated(small_cases)
    assert "the emulation lacks libdevice's cyl_bessel_i0" in outcomes.pop("lacking")
    assert outcomes == {
        "e4m3": [2.0, 1.0, 1.0, 1.25, -0.234375],  # the first two carry into the exponent, and the next two are ties
        "e5m2": [2.0, 1.0, 1.0],
        "bf16": [1 + 2**-7, 1.0],
        "constants": [15.0, 21.0],
        "reductions": [5.0, 15.0, 1.0],
        "by value": [[1], [3]],
        "new memory": True,
    }


def with_a_kernel_of_an_extension(world):
    ctypes.CDLL(os.environ["LD_PRELOAD"]).cudaLaunchKernel()


def test_a_kernel_that_is_launched_past_the_emulation_is_no_pass():
    with pytest.raises(UserError, match=r"lacks a kernel .* at \S+test_emulation.py:\d+: .*cudaLaunchKernel"):
        emulated(with_a_kernel_of_an_extension)


def check_the_table(world):
    names = [name for name, kernel in KERNELS.items() if not kernel.is_optional]
    for name in names:
        assert_matches_its_definition(name, torch.bfloat16, "cuda")
    return names


def test_the_tables_kernels_give_their_definitions_values_and_gradients():
    """On an A100, so that SDPA takes FlashAttention. The other tests have cuDNN's attention."""
    assert {"flex attention", "SDPA with a dense mask"} < set(emulated(check_the_table, "a100"))


def errors_of_fla(world):
    errors = {
        name: errors_of(KERNELS[name], CASES[name], torch.bfloat16, "cuda") for name in KERNELS if "fla's" in name
    }
    return {name: max(found.values()) / CASES[name].allowed(torch.bfloat16) for name, found in errors.items()}


def test_flas_kernels_give_the_definitions_values_and_gradients():
    """On an A100, where fla takes any Triton."""
    errors = emulated(errors_of_fla, "a100")
    print(errors)
    assert len(errors) == 2
    assert max(errors.values()) < 1
