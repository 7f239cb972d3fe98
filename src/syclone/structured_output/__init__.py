"""GBNF grammars and JSON schemas that constrain generation, enforced through llguidance."""
