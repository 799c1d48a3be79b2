"""The rates at which the planner and the rehearsal price a GPU's work. They are assumed, and none is measured."""

from typing import Literal, NamedTuple

from shardwright.devices import Device

AttentionKernel = Literal["cudnn", "flash", "efficient", "flex"]

MATMUL_SHARE = 0.65  # of the data sheet's peak, by default
MEMORY_SHARE = 0.78  # of its memory bandwidth
LINK_SHARE = 0.7  # of the bandwidth between GPUs
# A library's Triton kernel, such as fla's, takes this many times as long as it would to move its tensors once.
LIBRARY_TRITON_PASSES = 1.5
LAUNCH_GAP = 2e-6  # seconds between two kernels
LINK_LATENCY = 10e-6  # seconds before a collective moves anything within a node
NETWORK_LATENCY = 30e-6  # the same between nodes
ATTENTION_BACKWARD = 2.5  # times the forward pass's FLOPs, since a fused kernel computes the scores again
# fp8 matmuls and attention kernels reach this much of the 16-bit matmuls' share of the peak.
_FP8 = 0.9
_ATTENTION: dict[AttentionKernel, float] = {"cudnn": 0.78, "flash": 0.5, "efficient": 0.26, "flex": 0.54}


class Rates(NamedTuple):
    """Converts a GPU's work to seconds. An `element` is the bytes of one number in the operands."""

    device: Device
    efficiency: float = MATMUL_SHARE

    def matmul(self, flops: float, element: int) -> float:
        """Return the seconds of a matmul."""
        if element == 1:
            teraflops = _FP8 * (self.device.fp8 or self.device.bf16)
        else:
            teraflops = self.device.bf16 if element == 2 else self.device.fp32
        return flops / (teraflops * 1e12 * self.efficiency)

    def attention(self, flops: float, element: int, kernel: AttentionKernel) -> float:
        """Return the seconds of an attention kernel. `flops` count only the pairs of tokens that it does not skip."""
        return self.matmul(flops, element) / _ATTENTION[kernel]

    def memory(self, size: float) -> float:
        """Return the seconds that it takes to read or write `size` bytes."""
        return size / (self.device.bandwidth * 1e9 * MEMORY_SHARE)


def visible_share(length: int, window: int | None, is_causal: bool) -> float:
    """Return the share of all pairs of tokens that a mask shows, in a sequence that is one document."""
    reach = min(window or length, length) / length
    return (reach - reach**2 / 2) * (1 if is_causal else 2)
