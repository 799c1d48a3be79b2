"""Copying a run's metrics to W&B or TensorBoard, in a process that training never waits for."""
