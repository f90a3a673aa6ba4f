"""Tensors that hold no memory, and fetch their values when an operator or a kernel reads them."""
