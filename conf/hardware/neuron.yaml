# AWS Trainium through TorchNeuron, for workload=t5_encoder. It has never been run.
device: neuron
