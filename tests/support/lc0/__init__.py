"""Generators, references and positions for the chess tests."""
