"""The values that pass between the stages, the verdict, and the protocols."""
