"""Sweeps: configuration, child processes, measurement and records."""
