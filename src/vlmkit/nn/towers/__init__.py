"""The modules of vision towers."""
