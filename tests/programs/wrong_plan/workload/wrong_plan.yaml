# @package _global_
defaults:
  - t5_encoder

workload:
  _target_: wrong_plan.WrongPlan
  unsummed: null
