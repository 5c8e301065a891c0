compute_capability: 9.0
memory_gb: 141
peak_tflops: 989
gpu_name: '\bH200\b'
