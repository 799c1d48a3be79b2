"""The training step, the loop around it, saving checkpoints, and the run folder."""
