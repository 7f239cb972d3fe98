"""Token sampling on the device."""
