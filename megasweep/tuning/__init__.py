"""The search for the fastest layout, and in loss/ for the lowest loss. They share one loop."""
