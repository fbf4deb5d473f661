"""Policies decide; the engine acts. They are given arrays and timings, and touch no device, file or clock."""
