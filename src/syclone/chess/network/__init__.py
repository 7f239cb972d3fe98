"""The layers of an lc0 network as graph operations, and batched evaluation with them."""
