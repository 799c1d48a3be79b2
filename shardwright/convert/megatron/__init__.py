"""Reading and writing Megatron-LM's checkpoints, and translating its launch scripts."""
