"""Evaluation tasks: from files and lm-evaluation-harness to questions, and from their scores to metrics."""
