"""Passes that no clock sees: recording the tokens to replay, and scoring lossy arms."""
