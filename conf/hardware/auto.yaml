# This machine's first visible GPU, or its CPU when it has none.
device: auto
