# @package _global_
impl: local
