"""The search for the lowest loss: ask Optuna, train, tell it the result, repeat."""
