"""Importing this module registers the built-in architectures, mixers, MLPs, norms and activations."""

import shardwright.models.activations
import shardwright.models.kinds
import shardwright.models.mla.kind
import shardwright.models.retro.kind  # noqa: F401
