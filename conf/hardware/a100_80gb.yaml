compute_capability: 8.0
memory_gb: 80
peak_tflops: 312
gpu_name: '\bA100.*80GB'
