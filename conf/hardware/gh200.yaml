compute_capability: 9.0
memory_gb: 96
peak_tflops: 989
gpu_name: '\bGH200\b'
gpus_per_node: 4
