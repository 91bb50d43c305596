"""Process groups, sequence splits and the CPU adapter."""
