"""Open a live model, a worker or a file as one side of a run."""
