"""The built-in model families, which importing this package registers. It does not import torch."""

from shardwright.convert.families.deepseek_v3 import DEEPSEEK_V3
from shardwright.convert.families.gemma3 import GEMMA3
from shardwright.convert.families.gpt2 import GPT2, GPT_NEOX
from shardwright.convert.families.gpt_oss import GPT_OSS
from shardwright.convert.families.llama import LLAMA, MISTRAL, MIXTRAL
from shardwright.convert.families.olmo2 import OLMO2
from shardwright.convert.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from shardwright.convert.families.smollm3 import SMOLLM3
from shardwright.convert.families.table import Family
from shardwright.registry import FAMILIES

__all__ = ["FAMILIES", "Family"]

# The order matters, because an export takes the first family that can express the model.
_DENSE = (LLAMA, MISTRAL, QWEN2, QWEN3, GPT2, GPT_NEOX, SMOLLM3, OLMO2, GEMMA3)
_MOE = (MIXTRAL, QWEN3_MOE, GPT_OSS, DEEPSEEK_V3)
for _family in (*_DENSE, *_MOE):
    FAMILIES.add(_family.name, _family)
