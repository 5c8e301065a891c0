# @package _global_
dtype: bf16
