format: e4m3
recipe: delayed
