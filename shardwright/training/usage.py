"""How well a run uses its machines: speed and memory."""

import ctypes
import resource

import torch

from shardwright.conf.schema import Config
from shardwright.devices import peak_flops
from shardwright.models.flops import training_flops
from shardwright.training.trainer import Trainer

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc's malloc.h


def keep_freed_memory() -> None:
    """As CUDA's allocator does. glibc would hand each large tensor's pages back, and fault them in again each step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class Usage:
    def __init__(self, trainer: Trainer, config: Config) -> None:
        self._device, train = trainer.world.device, config.train
        self.device_name = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "CPU rank"
        self.parameters = trainer.count_parameters()
        self._flops_per_rank = training_flops(config) / config.parallel.world_size
        known = peak_flops(self.device_name, train.precision or "fp32")
        self._peak = train.peak_tflops * 1e12 if train.peak_tflops else known

    def speed(self, tokens: int, seconds: float) -> dict[str, float]:
        """Of a step that computed those tokens, with a label or not."""
        rate = tokens / seconds
        share = {"mfu": float(f"{rate * self._flops_per_rank / self._peak:.4g}")} if self._peak else {}
        return {"tokens_per_s": round(rate, 1)} | share

    def peak_gigabytes(self) -> float:
        """The most that this rank has held: in tensors on a GPU, and in all on a CPU."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device) / 1e9
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
