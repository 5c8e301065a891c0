compute_capability: 9.0
memory_gb: 80
peak_tflops: 989
gpu_name: '\bH100\b'
memory_gb_s: 3350
node_link_gb_s: 450
network_gb_s: 50
# Fitted to published runs; see docs/prediction.md.
matmul_efficiency: 0.655
attention_efficiency: 0.472
memory_efficiency: 0.778
node_link_efficiency: 0.572
network_efficiency: 0.85
node_link_latency_us: 5.48
network_latency_us: 30.6
launch_us: 45.7
fp8_speedup: 2
