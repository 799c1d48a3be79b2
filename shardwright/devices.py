"""GPU specifications from NVIDIA's data sheets. Nothing here is measured."""

import re
from typing import NamedTuple

from shardwright.errors import UserError


class Device(NamedTuple):
    """A GPU model. The peak rates are for dense matmuls."""

    pattern: str  # This regular expression matches the name that the driver reports.
    capability: tuple[int, int]
    memory: int  # GiB that the driver reports for the largest variant, rounded; a data sheet may count more
    fp32: float  # This is the peak TFLOP/s without TF32, which training leaves off.
    bf16: float  # This is the peak TFLOP/s in bf16 and fp16.
    fp8: float | None  # This is the peak TFLOP/s, or None if the GPU has no fp8.
    bandwidth: float  # This is the memory bandwidth in GB/s.
    link: float  # GB/s each way to the other GPUs of a node: NVLink on SXM boards, otherwise PCIe
    network: float  # GB/s each way per GPU between nodes, in a typical cluster of these GPUs


# A name is looked up in order, so the more specific patterns come first.
DEVICES = {
    "a100-pcie": Device(r"\bA100\b.*\bPCIe", (8, 0), 80, 19.5, 312, None, 1935, 32, 12.5),
    "a100": Device(r"\bA100\b", (8, 0), 80, 19.5, 312, None, 2039, 300, 25),
    "h100-pcie": Device(r"\bH100 PCIe", (9, 0), 80, 51, 756, 1513, 2000, 64, 25),
    "h100-nvl": Device(r"\bH100 NVL", (9, 0), 94, 60, 835, 1670, 3900, 64, 25),
    "h100": Device(r"\bH100\b", (9, 0), 80, 67, 989, 1979, 3350, 450, 50),
    "h200-nvl": Device(r"\bH200 NVL", (9, 0), 140, 60, 835, 1670, 4800, 64, 25),
    "h200": Device(r"\bH200\b", (9, 0), 140, 67, 989, 1979, 4800, 450, 50),
    "b200": Device(r"\bB200\b", (10, 0), 178, 75, 2250, 4500, 7700, 900, 50),
    "l40s": Device(r"\bL40S\b", (8, 9), 45, 91.6, 362, 733, 864, 32, 12.5),
}
DEFAULT_DEVICE = "h100"
RESERVE = 0.1  # By default, this share of memory is left for CUDA, NCCL and fragmentation.
# The bytes of shared memory that a kernel's thread block may have, by compute capability.
SHARED_MEMORY = {(8, 0): 163 << 10, (8, 9): 99 << 10, (9, 0): 227 << 10, (10, 0): 227 << 10}


def check_precision(name: str, precision: str | None) -> None:
    """Refuse fp8 on a device that lacks it. `name` is a key of `DEVICES`."""
    if precision == "fp8" and not DEVICES[name].fp8:
        raise UserError(f"--device {name} has no fp8. Choose another, or set train.precision=bf16.")


def flops_of(device: Device, precision: str) -> float | None:
    """Return the device's dense peak in FLOP/s, or None if it lacks that precision."""
    peak = {"fp32": device.fp32, "bf16": device.bf16, "fp16": device.bf16, "fp8": device.fp8}[precision]
    return peak and peak * 1e12


def peak_flops(device_name: str, precision: str) -> float | None:
    """Return the peak FLOP/s for a name from `torch.cuda.get_device_name()`, or None for an unknown or MIG device."""
    if "MIG" in device_name:
        return None
    for device in DEVICES.values():
        if re.search(device.pattern, device_name, re.IGNORECASE):
            return flops_of(device, precision)
    return None
