"""The frontend: traces Python functions into IR."""
