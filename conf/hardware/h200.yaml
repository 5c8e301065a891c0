compute_capability: 9.0
memory_gb: 141
peak_tflops: 989
gpu_name: '\bH200\b'
memory_gb_s: 4800
node_link_gb_s: 450
network_gb_s: 50
