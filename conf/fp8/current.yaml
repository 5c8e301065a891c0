format: hybrid
recipe: tensorwise
