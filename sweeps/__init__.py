"""From overrides to planned runs, and the folder that holds them."""
