# A site's own file starts with `defaults: [slurm]`. config.yaml describes the other keys.
name: slurm
timeout_min: 60
hang_factor: 10
