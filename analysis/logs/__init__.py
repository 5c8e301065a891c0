"""Read training logs. Only the standard library is used, since each supervisor does it too."""
