# This machine: all its GPUs, or as few CPU processes as the layout needs.
kind: local
accelerator: auto
devices: null
env: {}

# For several machines with no scheduler, run the same command on each, with its own launcher.node_rank.
nodes: null
master_addr: null
master_port: null
