"""compare, check, capture and explain, on one skeleton."""
