compute_capability: 9.0
memory_gb: 96
peak_tflops: 989
gpu_name: '\bGH200\b'
gpus_per_node: 4
memory_gb_s: 4000
node_link_gb_s: 450
network_gb_s: 25
# Fitted to published runs; see docs/prediction.md.
matmul_efficiency: 0.522
attention_efficiency: 0.493
memory_efficiency: 0.783
node_link_efficiency: 0.695
network_efficiency: 0.308
node_link_latency_us: 5
launch_us: 45.1
fp8_speedup: 1.84
