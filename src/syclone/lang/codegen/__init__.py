"""Code generators, which write an IR function as source code for a backend."""
