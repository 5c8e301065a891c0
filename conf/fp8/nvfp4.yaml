format: e2m1
recipe: nvfp4
