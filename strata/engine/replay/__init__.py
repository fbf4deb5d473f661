"""Runs the placement policies over a trace, with no weights and no device."""
