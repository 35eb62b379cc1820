"""Remarks that rest on no claim, and leave the verdict alone."""
