"""From a command line to each arm's checked options."""
