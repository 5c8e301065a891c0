format: e4m3
recipe: mxfp8
