compute_capability: 9.0
memory_gb: 80
peak_tflops: 989
gpu_name: '\bH100\b'
