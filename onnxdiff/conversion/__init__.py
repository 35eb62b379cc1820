"""Convert the weights of B into those of A, and compare how the two are initialised."""
