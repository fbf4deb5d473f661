"""Composition, prefill, the decode loop and sampling."""
