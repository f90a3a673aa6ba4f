"""The built-in transforms. Each file or folder holds all of one transform's behaviour."""
