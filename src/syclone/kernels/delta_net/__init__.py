"""Gated DeltaNet: a short causal convolution, then a recurrence with one state matrix per head."""
