format: e4m3
recipe: blockwise
