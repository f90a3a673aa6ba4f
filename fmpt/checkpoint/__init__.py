"""Checkpoints and exports. docs/checkpoints.md describes the format."""
