"""Tells one run from another, by its model, optimizer, functions and data."""
