"""Reads other trainers' config files as keywords of `build_step`. No file is ever executed."""
