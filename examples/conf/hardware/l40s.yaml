compute_capability: 8.9
memory_gb: 48
peak_tflops: 362
gpu_name: L40S
