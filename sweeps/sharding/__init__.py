"""Where each rank sits, what it holds of each tensor, what it exchanges, and how it is seeded."""
