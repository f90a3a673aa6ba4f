"""The training step. Start at step.py, which docs/architecture.md follows."""
