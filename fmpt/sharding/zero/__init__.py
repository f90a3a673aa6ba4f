"""Data parallelism: reducing gradients over the data ranks, and gathering sharded weights."""
