"""What `tests/test_versions.py` runs in environments with other versions of the libraries."""
