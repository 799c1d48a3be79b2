"""Importing this module registers the built-in architectures, mixers, MLPs, norms and activations."""

import shardwright.models.activations
import shardwright.models.architecture
import shardwright.models.ffn.kinds
import shardwright.models.kinds
import shardwright.models.mixers.linear_attention
import shardwright.models.mixers.mla
import shardwright.models.norm_kinds
import shardwright.models.retro.kind  # noqa: F401
