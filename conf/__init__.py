"""The config groups, their typed schema and its checks. Nothing here imports torch."""
