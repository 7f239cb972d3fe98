"""Tests a driver in a child process. `devices.discovery.probe_client` starts it."""
