"""Reads the user's loaders on all ranks: their order, their random numbers, and a position in them."""
