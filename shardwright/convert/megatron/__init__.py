"""Megatron-LM's checkpoints and launch scripts."""
