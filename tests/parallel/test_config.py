"""Our options beside megatron-core's, in its config."""

import pytest
import torch

from shardwright.kernels.table import KernelOptions, kernel_options_of
from shardwright.parallel.config import changed
from shardwright.parallel.mcore import ModelParallelConfig


def test_a_plain_config_takes_our_options_in_a_copy_that_keeps_its_other_fields():
    plain = ModelParallelConfig(params_dtype=torch.bfloat16)
    config = changed(plain, kernels=KernelOptions(fp8=True))
    assert (config.params_dtype, kernel_options_of(config)) == (torch.bfloat16, KernelOptions(fp8=True))
    assert kernel_options_of(plain) == KernelOptions()


def test_a_field_that_no_config_declares_is_refused():
    with pytest.raises(TypeError, match="no field kernel"):
        changed(ModelParallelConfig(), kernel=KernelOptions())
