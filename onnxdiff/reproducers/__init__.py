"""Write, for each finding, a small script that shows it with NumPy and the frameworks alone."""
