# A site file: what this cluster needs, and nothing about a sweep.
defaults: [slurm]

partition: gpu
account: my-project
timeout_min: 90
max_parallel: 16
gpu_request: gpus-per-node
cpus_per_gpu: 12
setup:
  - module load cuda
sbatch:
  mem: 0
  exclusive: true
report_sbatch:
  partition: cpu
  mem: 4G
