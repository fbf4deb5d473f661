"""The `cuda` backend. `modules`, `launches` and `experts` only describe work, and need no CuPy."""
