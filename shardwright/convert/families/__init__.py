"""The built-in model families, which importing this package registers. It does not import torch."""

from shardwright.convert.families.deepseek_v3 import DEEPSEEK_V3
from shardwright.convert.families.gemma2 import GEMMA2
from shardwright.convert.families.gemma3 import GEMMA3
from shardwright.convert.families.glm4_moe import GLM4_MOE
from shardwright.convert.families.gpt2 import GPT2, GPT_NEOX
from shardwright.convert.families.gpt_oss import GPT_OSS
from shardwright.convert.families.kimi_linear import KIMI_LINEAR
from shardwright.convert.families.llama import LLAMA, MISTRAL, MIXTRAL
from shardwright.convert.families.olmo2 import OLMO2
from shardwright.convert.families.olmo3 import OLMO3
from shardwright.convert.families.olmo_hybrid import OLMO_HYBRID
from shardwright.convert.families.phi3 import PHI3
from shardwright.convert.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from shardwright.convert.families.qwen3_next import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
from shardwright.convert.families.smollm3 import SMOLLM3
from shardwright.convert.families.table import Family
from shardwright.registry import FAMILIES

__all__ = ["FAMILIES", "Family"]

# The order matters, because an export takes the first family that can express the model.
_DENSE = (LLAMA, MISTRAL, QWEN2, QWEN3, GPT2, GPT_NEOX, SMOLLM3, OLMO2, OLMO3, GEMMA2, GEMMA3, PHI3)
_MOE = (MIXTRAL, QWEN3_MOE, GPT_OSS, DEEPSEEK_V3, GLM4_MOE)
_HYBRID = (QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT, OLMO_HYBRID, KIMI_LINEAR)
for _family in (*_DENSE, *_MOE, *_HYBRID):
    FAMILIES.add(_family.name, _family)
