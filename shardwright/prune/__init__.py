"""Structured pruning: measuring what matters in a model, choosing what to keep, and cutting its tensors."""
