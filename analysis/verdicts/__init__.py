"""Whether runs train the same model: pass, fail or inconclusive, with the evidence."""
