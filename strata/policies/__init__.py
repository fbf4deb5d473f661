"""Policies decide; the engine acts. They see arrays and touch no device, file or clock."""
