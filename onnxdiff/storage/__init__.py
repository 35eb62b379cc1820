"""Read and write captures, exported models and logs."""
