"""Graph building, memory planning and matmul dispatch, for language models and chess networks."""
