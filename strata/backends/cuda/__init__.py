"""The `cuda` backend. `launches` and `experts` only describe work, and need no CuPy."""
