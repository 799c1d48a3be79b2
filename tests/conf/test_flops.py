"""The FLOPs formula against PyTorch's count of what the model really multiplies, and the table of devices."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shardwright.conf.schema import RetrievalConfig
from shardwright.devices import peak_flops
from shardwright.models.ffn.moe import expert_matmul  # noqa: F401  (it registers the operators)
from shardwright.models.flops import training_flops
from shardwright.models.language_model import LanguageModel
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.training.random_samples import random_batch
from tests.options import DEEPSEEK, MIXTRAL, RETRO, name
from tests.support import GPT2, LLAMA, small_config

SEQ, BATCH, NEIGHBORS = 16, 3, 3
MLA = {"attention": "mla", "num_query_groups": None}
MLA["options"] = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 4}
# The counter does not know the CPU's fused attention, and padded rows of the vocabulary are not the model's work.
COUNTABLE = {"use_flash_attention": False, "make_vocab_size_divisible_by": 1}
# The operators that the counter does not know, by the shapes of their arguments.
MATMULS = {
    torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left[0] * left[1] * right[1],
    torch.ops.shardwright.expert_matmul: lambda x, weights, counts, **_: 2 * x[0] * x[1] * weights[1],
    torch.ops.shardwright.expert_weight_gradient: lambda grad, x, counts, **_: 2 * x[0] * x[1] * grad[1],
}


@pytest.mark.parametrize(
    "options",
    [
        GPT2,
        LLAMA | {"kv_channels": 12},
        LLAMA | MIXTRAL,
        GPT2 | DEEPSEEK | {"moe_frequency": 2},
        LLAMA | MIXTRAL | MLA | {"moe_dense_layers": 1, "mtp_num_layers": 2},
        LLAMA | RETRO,
        GPT2 | RETRO | MIXTRAL | {"enc_num_layers": 3, "enc_cross_attention": [0, 2]},
    ],
    ids=name,
)
def test_the_formula_equals_the_products_of_a_forward_and_backward_pass(options):
    assert_flops_are_counted(options)


def assert_flops_are_counted(options):
    config = replace(small_config(options | COUNTABLE), retrieval=RetrievalConfig(neighbors=NEIGHBORS))
    network = LanguageModel(ModelParallelConfig(), config.model, end_id=0)
    batch = random_batch(config, np.arange(BATCH)[None])[0].map(torch.from_numpy)
    with FlopCounterMode(display=False, custom_mapping=MATMULS) as counter:
        network(batch).backward()
    assert training_flops(config) * SEQ * BATCH == counter.get_total_flops()


@pytest.mark.parametrize(
    ("device", "precision", "teraflops"),
    [
        ("NVIDIA A100-SXM4-40GB", "bf16", 312),
        ("NVIDIA A100-PCIE-40GB", "fp32", 19.5),
        ("NVIDIA H100 80GB HBM3", "fp16", 989),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA H100 NVL", "bf16", 835),
        ("NVIDIA H200", "fp8", 1979),
        ("NVIDIA B200", "bf16", 2250),
        ("NVIDIA A100 80GB PCIe", "fp8", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
        ("NVIDIA GB200", "bf16", None),
        ("NVIDIA L40", "bf16", None),
        ("CPU rank", "fp32", None),
    ],
)
def test_a_device_is_told_from_those_with_a_like_name(device, precision, teraflops):
    assert peak_flops(device, precision) == (teraflops and teraflops * 1e12)
