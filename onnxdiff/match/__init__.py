"""Pair the weights and values of two captures, and cut the graphs into regions."""
