"""Tables of layouts, with or without measurements: reading, predicting and scoring them."""
