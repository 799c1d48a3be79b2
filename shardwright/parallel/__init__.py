"""Process groups, CPU support, and everything that reaches into megatron-core."""
