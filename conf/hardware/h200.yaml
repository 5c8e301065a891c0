compute_capability: 9.0
memory_gb: 141
gpu_name: '\bH200\b'
