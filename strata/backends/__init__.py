"""The op protocol, and the `cuda`, `cpu` and `reference` backends behind it."""
