"""How well a run uses its machines: speed and memory."""

import ctypes
import resource

import torch

from shardwright.conf.schema import Config
from shardwright.devices import peak_flops
from shardwright.models.flops import training_flops
from shardwright.training.trainer import Trainer

# These are parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, as CUDA's caching allocator does.

    It would otherwise hand each large tensor's pages back to the kernel, and fault them in again in every step.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class Usage:
    """Computes a run's throughput, MFU and peak memory. All ranks construct it together, to count the parameters."""

    def __init__(self, trainer: Trainer, config: Config) -> None:
        train = config.train
        self._device = trainer.world.device
        self.device_name = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "CPU rank"
        self.parameters = trainer.count_parameters()
        self._flops_per_token_and_rank = training_flops(config) / config.parallel.world_size
        data_sheet_peak = peak_flops(self.device_name, train.precision or "fp32")
        self._peak_flops = train.peak_tflops * 1e12 if train.peak_tflops else data_sheet_peak

    def speed(self, tokens: int, seconds: float) -> dict[str, float]:
        """Return a step's `tokens_per_s`, and its `mfu` if the peak is known. Tokens without a label count too."""
        tokens_per_second = tokens / seconds
        metrics = {"tokens_per_s": round(tokens_per_second, 1)}
        if self._peak_flops:
            mfu = tokens_per_second * self._flops_per_token_and_rank / self._peak_flops
            metrics["mfu"] = float(f"{mfu:.4g}")
        return metrics

    def peak_gigabytes(self) -> float:
        """Return this rank's peak memory: that of its tensors on a GPU, and its resident set on a CPU."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device) / 1e9
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
