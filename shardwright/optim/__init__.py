"""The update rules, the sharded state that they work on, and the learning-rate schedule."""
