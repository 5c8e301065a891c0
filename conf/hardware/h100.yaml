compute_capability: 9.0
memory_gb: 80
peak_tflops: 989
gpu_name: '\bH100\b'
memory_gb_s: 3350
node_link_gb_s: 450
network_gb_s: 50
