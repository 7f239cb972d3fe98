"""Relocatable bundles: a Python interpreter, syclone, and the libraries that its backends load."""

from syclone.bundle.writer import write_bundle

__all__ = ["write_bundle"]
