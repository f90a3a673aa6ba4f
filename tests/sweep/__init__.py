"""The sweep over transformers' architectures. `python -m tests.sweep` runs it whole, and the suite runs a sample."""
