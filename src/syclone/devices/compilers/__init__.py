"""Compilers from kernel IR to device binaries, and the cache of loaded programs."""
