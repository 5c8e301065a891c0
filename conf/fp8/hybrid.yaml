format: hybrid
recipe: delayed
