"""Where each expert lives, and how it gets there."""
