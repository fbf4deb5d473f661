"""One arm: settling its job, and the process that runs and measures it."""
