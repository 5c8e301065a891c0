# @package _global_
impl: auto
