"""The specs of what turns a tower's output into image tokens."""
