"""The feed-forward sublayers: the dense MLP and the mixture of experts (MoE)."""
