compute_capability: 8.0
memory_gb: 40
peak_tflops: 312
gpu_name: '\bA100.*40GB'
memory_gb_s: 1555
node_link_gb_s: 300
network_gb_s: 25
