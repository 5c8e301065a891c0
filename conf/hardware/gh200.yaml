compute_capability: 9.0
memory_gb: 96
peak_tflops: 989
gpu_name: '\bGH200\b'
gpus_per_node: 4
memory_gb_s: 4000
node_link_gb_s: 450
network_gb_s: 25
