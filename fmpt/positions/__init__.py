"""Runs a module on some of a row's positions: cuts its arguments, and finds out by trial whether that is exact.

A module is *position-wise* if its result at each position depends on that position alone, apart from its attention.
"""
