"""Sides that are files: stored captures, series of them, and exported models."""
