compute_capability: 8.0
memory_gb: 80
peak_tflops: 312
gpu_name: '\bA100.*80GB'
memory_gb_s: 2039
node_link_gb_s: 300
network_gb_s: 25
