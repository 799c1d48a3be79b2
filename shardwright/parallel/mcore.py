"""The one import of megatron-core: all that we use of it, without its warnings."""

import logging
import warnings
from unittest.mock import patch

import torch

# megatron-core reports on every rank that Apex and Transformer Engine are missing. We need neither.
logging.getLogger("megatron").setLevel(logging.ERROR)
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime is found"
# 0.16.1 names `torch.jit.script` without calling it, and torch 2.16 no longer has it.
with warnings.catch_warnings(), patch.object(torch.jit, "script", getattr(torch.jit, "script", None), create=True):
    warnings.simplefilter("ignore")
    # megatron-core would import the two unused modules on first use: in every rank, and too late for `cpu.py` to see.
    from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
        param_and_grad_buffer,
    )
    from megatron.core.enums import ModelType
    from megatron.core.models import gpt  # noqa: F401
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig, multi_token_prediction  # noqa: F401

warnings.filterwarnings("ignore", message="full scope is deprecated")  # 0.16.1 warns of its own default.
# megatron-core calls collectives by names that recent PyTorch releases deprecate.
warnings.filterwarnings("ignore", category=FutureWarning, message=r"`torch\.distributed\.\w+` is deprecated")


def mark(parameter: torch.Tensor, **attributes: object) -> None:
    """Set attributes that megatron-core itself reads from a parameter, and that no class declares.

    Those are `allreduce`, `main_grad`, `sequence_parallel` and `shared_embedding`. What only our code reads belongs in
    `placement.ParameterInfo`.
    """
    for name, value in attributes.items():
        setattr(parameter, name, value)


__all__ = [
    "DistributedDataParallel",
    "DistributedDataParallelConfig",
    "ModelParallelConfig",
    "ModelType",
    "ProcessGroupCollection",
    "TransformerConfig",
    "finalize_model_grads",
    "get_forward_backward_func",
    "mark",
    "parallel_state",
    "param_and_grad_buffer",
    "tensor_parallel",
]
