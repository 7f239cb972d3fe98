"""Workers, which host a model in this process or on a Ray cluster."""
