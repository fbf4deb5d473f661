"""Mixture-of-experts inference across VRAM, RAM and the model file."""
