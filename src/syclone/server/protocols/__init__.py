"""Wire protocols: routes, request parsing, and serialization of events and errors."""
