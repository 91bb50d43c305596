"""The families that ship. Each reads a `config.json` into parts, and names their published tensors."""
