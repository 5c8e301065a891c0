# @package _global_
dtype: fp16
