# Slurm, with vlmkit installed where the nodes see it. Copy this file, edit it, and pass launcher=./my_site.yaml.
kind: slurm
nodes: null  # As the recipe is sized for.
devices: null
account: null
partition: null
qos: null
time: "04:00:00"  # A run that needs longer saves and requeues itself.
gpu_type: null
cpus_per_task: null
sbatch: {}  # Such as {mem: 0, exclusive: true, constraint: h100}.
setup: []  # Shell lines, such as ["module load cuda"].
env: {}  # Such as {NCCL_SOCKET_IFNAME: ib0}.

# To submit from another machine. Paths then mean those on the cluster.
ssh_host: null
ssh_python: python3
ssh_dir: "~"
