"""Reading Leela Chess Zero network files."""
