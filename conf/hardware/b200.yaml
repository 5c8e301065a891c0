compute_capability: 10.0
memory_gb: 180
gpu_name: '\bB200\b'
