"""The mixture-of-experts (MoE) layer."""
