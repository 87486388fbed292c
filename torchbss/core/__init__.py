"""Checks on options and input, batches, and devices: what every other layer uses."""
