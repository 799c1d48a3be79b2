"""The gated delta rule in the Triton kernels of `fla-core`, which a GPU uses if that package is installed."""

from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from torch import Tensor
from torch.torch_version import TorchVersion

LARGEST_KEY = 256
# At the start of a document, the state decays by e⁻⁴⁰, which is far below any rounding. fla's own way to pack documents
# needs their number on the host, which would wait for the GPU in every micro-batch. A stronger decay would cost
# precision, since the kernels subtract cumulative sums of it.
_FORGETTING = -40.0


@cache
def obstacle(gpu: tuple[int, int], decays_by_channel: bool) -> str | None:
    """Return why this installation cannot run the kernel on this GPU, or None if it can."""
    try:
        version("fla-core")
        triton = version("triton")
    except PackageNotFoundError:
        return "fla needs the `fla` extra, and a CUDA build of torch"
    if gpu < (8, 0):
        return "fla needs an A100 or a later GPU"
    # fla refuses this in its backward pass, because the kernel gives wrong gradients there.
    if gpu[0] == 9 and not decays_by_channel and TorchVersion(triton) < "3.7.1":
        return f"on Hopper, fla needs Triton 3.7.1 or later, and this is {triton}"
    return None


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, starts: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute `models.mixers.delta_rule.gated_delta_rule`. fla takes its tensors with the batch first."""
    log_decay = log_decay.float().masked_fill(starts[:, :, None, None], _FORGETTING)
    kernel = _kernel(decays_by_channel=log_decay.shape[3] > 1)
    inputs = (x.transpose(0, 1) for x in (query, key, value, log_decay.squeeze(3), beta))
    output, last_state = kernel(*inputs, scale=1.0, initial_state=state, output_final_state=True)
    return output.transpose(0, 1), last_state


def _kernel(decays_by_channel: bool) -> Any:
    # fla is optional, and takes seconds to import.
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    return chunk_kda if decays_by_channel else chunk_gated_delta_rule
