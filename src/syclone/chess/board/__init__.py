"""Board parsing, legal move generation, and the encoding of positions as network input."""
