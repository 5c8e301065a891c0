# @package _global_
dtype: fp32
