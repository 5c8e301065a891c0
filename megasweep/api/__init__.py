"""`megasweep.plan` and `megasweep.run`, which the commands of the same names are layers over."""
