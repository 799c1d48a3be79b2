"""Every entry of the kernel table on the device, against its definition in fp64 on the CPU."""

from importlib.util import find_spec

import pytest
import torch

from shardwright.kernels import fla
from tests.gpu.support import needs
from tests.kernels.cases import CASES, COMPILED, assert_matches_its_definition

pytestmark = pytest.mark.gpu
ONLY_ON_A_GPU = ("flex attention", "fp8 grouped matmul", "cuBLAS router logits", "cuBLAS gradient accumulation")
OLDEST_GPU = {
    "flex attention": (8, 0),
    "fp8 matmul": (8, 9),
    "fp8 grouped matmul": (9, 0),
    "FlashAttention 4": (9, 0),
    "cuBLAS router logits": (8, 0),
    "grouped matmul": (8, 0),
    "grouped matmul (idle experts masked)": (8, 0),
    "Apex's gradient accumulation": (8, 0),
    "cuBLAS gradient accumulation": (8, 0),
}


@pytest.mark.parametrize(
    ("kernel", "dtype", "compiled"),
    [
        pytest.param(kernel, dtype, compiled, id=f"{kernel}-{dtype}-{'compiled' if compiled else 'eager'}")
        for kernel, case in CASES.items()
        for dtype in case.dtypes
        for compiled in ([False, True] if kernel in COMPILED else [False])
        if "emulated" not in kernel
    ],
)
def test_a_kernel_gives_its_definitions_values_and_gradients(kernel, dtype, compiled, device):
    needs(device, capability=OLDEST_GPU.get(kernel, (0, 0)))
    if kernel.startswith("Apex") and (device.type == "cpu" or not find_spec("amp_C")):
        pytest.skip("needs NVIDIA Apex")
    if device.type == "cpu" and kernel in ONLY_ON_A_GPU:
        pytest.skip("needs a GPU")
    if kernel.startswith("fla's") and (
        device.type == "cpu" or fla.obstacle(torch.cuda.get_device_capability(), "KDA" in kernel)
    ):
        pytest.skip("needs the fla extra, and a GPU and a Triton that fla supports")
    if kernel == "FlashAttention 4" and (device.type == "cpu" or not find_spec("cutlass")):
        pytest.skip("needs the flash4 extra")
    if (
        kernel in ("grouped matmul", "fp8 grouped matmul")
        and device.type == "cuda"
        and torch.cuda.get_device_capability() != (9, 0)
    ):
        pytest.skip("the table has it for Hopper only")
    assert_matches_its_definition(kernel, dtype, device, compiled)
