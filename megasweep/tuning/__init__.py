"""The search for the fastest layout: predict, launch, read, repeat."""
