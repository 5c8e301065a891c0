# @package _global_
dtype: auto
