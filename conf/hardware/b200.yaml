compute_capability: 10.0
memory_gb: 180
peak_tflops: 2250
gpu_name: '\bB200\b'
