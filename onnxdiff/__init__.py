"""Find where two models differ, whose fault it is and how to fix it."""
