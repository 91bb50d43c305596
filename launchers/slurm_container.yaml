# Slurm, with each rank in a container, through Pyxis. Copy this file, edit it, and pass launcher=./my_site.yaml.
defaults: [slurm, _self_]

container: vlmkit.sqsh  # An image that has vlmkit installed: a file on the shared disk, or REGISTRY#IMAGE:TAG.
python: python
mounts: []  # SOURCE:TARGET. The run folder, the data, the weights and the caches are added.
