# @package _global_
impl: te
