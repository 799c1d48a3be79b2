"""Pretrain language models on megatron-core: one run, on any layout."""
