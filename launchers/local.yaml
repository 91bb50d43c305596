# This machine: all its GPUs, or as few CPU processes as the layout needs.
accelerator: auto
devices: null
