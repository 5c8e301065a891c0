format: null
recipe: null
