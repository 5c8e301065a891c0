"""From the profiler's traces to where a step's time went."""
