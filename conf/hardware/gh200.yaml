compute_capability: 9.0
memory_gb: 96
gpu_name: '\bGH200\b'
