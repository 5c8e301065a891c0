"""Submitting to Slurm through submitit, and what its jobs do to look after themselves."""
