"""Placement of a model on devices, and execution of scheduled batches."""
