"""Pipeline stages: who holds what, what a later stage needs of an earlier one, and how it gets there."""
