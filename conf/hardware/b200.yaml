compute_capability: 10.0
memory_gb: 180
peak_tflops: 2250
gpu_name: '\bB200\b'
memory_gb_s: 7700
node_link_gb_s: 900
network_gb_s: 50
# Fitted to published runs; see docs/prediction.md.
matmul_efficiency: 0.503
attention_efficiency: 0.391
memory_efficiency: 0.804
node_link_efficiency: 0.567
network_efficiency: 0.893
node_link_latency_us: 6.06
launch_us: 77.8
fp8_speedup: 2
