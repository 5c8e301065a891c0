compute_capability: 10.0
memory_gb: 180
peak_tflops: 2250
gpu_name: '\bB200\b'
memory_gb_s: 7700
node_link_gb_s: 900
network_gb_s: 50
