"""Process groups, sequence splits and the device that they run on."""
