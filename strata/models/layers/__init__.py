"""The layers that families share. Each reads its tensors from a pack, and is called with the ops of a pass."""
