# @package _global_
# A training script of your own, whose lines look like: [3] xent 4.9183216 in 0.001290s
defaults:
  - override /workload: command

workload:
  command: >-
    python examples/next_byte.py --batch {global_batch_size} --steps {train_iters} --seed {seed}
  patterns:
    iteration: '^\[(\d+)\]'
    loss: 'xent (\S+)'
    step_s: 'in (\S+)s'

train:
  global_batch_size: 64
