"""Tensor parallelism: how layers are split, and the collectives between their parts."""
