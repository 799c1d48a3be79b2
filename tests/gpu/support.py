import math

import pytest
import torch

from tests.support import assert_tensors_agree

COMPILING = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
# bf16 keeps 8 bits, and a gradient has been through some 50 roundings.
BF16_ERROR = math.sqrt(50) * 2**-8


def assert_close(ours, exact, precision):
    """Compare bf16 tensors all together and then one by one, so that a small tensor's gradient cannot go missing."""
    if precision == "fp32":
        return assert_tensors_agree(ours, exact)
    assert ours.keys() == exact.keys()
    errors, sizes = {key: (ours[key] - exact[key]).norm() for key in exact}, {key: exact[key].norm() for key in exact}
    whole = torch.stack(list(sizes.values())).norm()
    assert 0 < torch.stack(list(errors.values())).norm() < BF16_ERROR * whole
    assert not [key for key in exact if not errors[key] < 4 * BF16_ERROR * sizes[key] + 2**-11 * whole]


def needs(device, gpus=1, capability=(0, 0)):
    """A CPU stands in for any of them."""
    if device.type == "cuda" and (torch.cuda.device_count() < gpus or torch.cuda.get_device_capability() < capability):
        pytest.skip(f"needs {gpus} GPU(s) of capability {capability}")
