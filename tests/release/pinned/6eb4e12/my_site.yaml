kind: slurm
partition: gpu
sbatch: {mem: 0, exclusive: true}
