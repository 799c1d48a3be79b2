"""The rates at which the planner and the rehearsal price a GPU's work. They are assumed, and none is measured."""

from typing import Literal, NamedTuple

from shardwright.devices import Device

AttentionKernel = Literal["cudnn", "flash", "efficient", "flex"]

MATMUL_SHARE = 0.65  # of the data sheet's peak, by default
MEMORY_SHARE = 0.78  # of its memory bandwidth
LINK_SHARE = 0.7  # of the bandwidth between GPUs
LAUNCH_GAP = 2e-6  # seconds between two kernels
LINK_LATENCY = 10e-6  # seconds before a collective moves anything within a node
NETWORK_LATENCY = 30e-6  # and between nodes
ATTENTION_BACKWARD = 2.5  # times the forward pass's FLOPs, since a fused kernel computes the scores again
# How much of the 16-bit matmuls' share of the peak the others reach.
_FP8 = 0.9
_ATTENTION: dict[AttentionKernel, float] = {"cudnn": 0.78, "flash": 0.5, "efficient": 0.26, "flex": 0.54}


class Rates(NamedTuple):
    """Each method gives seconds. An `element` is the bytes of one number of the operands."""

    device: Device
    efficiency: float = MATMUL_SHARE

    def matmul(self, flops: float, element: int) -> float:
        device = self.device
        peak = {1: _FP8 * (device.fp8 or device.bf16), 2: device.bf16}.get(element, device.fp32)
        return flops / (peak * 1e12 * self.efficiency)

    def attention(self, flops: float, element: int, kernel: AttentionKernel) -> float:
        """`flops` are those of the pairs of tokens that the kernel does not skip."""
        return self.matmul(flops, element) / _ATTENTION[kernel]

    def memory(self, size: float) -> float:
        return size / (self.device.bandwidth * 1e9 * MEMORY_SHARE)


def visible_share(length: int, window: int | None, is_causal: bool) -> float:
    """Return the share of all pairs of tokens that a mask shows, in a sequence that is one document."""
    reach = min(window or length, length) / length
    return (reach - reach**2 / 2) * (1 if is_causal else 2)
