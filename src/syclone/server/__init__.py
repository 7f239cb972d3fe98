"""The HTTP server.

A module in `protocols` parses an HTTP body into one of the `requests`. A worker from `workers` runs
it and yields `events`, which the protocol's encoder serializes and `streaming` sends.
"""
