"""The backends. Each has a module with `list_devices` and `create_device`."""
