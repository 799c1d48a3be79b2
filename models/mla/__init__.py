"""Multi-head latent attention (MLA), as in DeepSeek-V3."""
