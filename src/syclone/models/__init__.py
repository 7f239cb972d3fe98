"""Model architectures, and the shared layers that they are built from."""
