"""Sweeps for loss: the best setting at each size, and the laws that carry it to a larger one."""
