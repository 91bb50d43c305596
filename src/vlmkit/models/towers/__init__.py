"""The specs of vision towers, each with its reader. Their modules are in `nn/towers/`."""
