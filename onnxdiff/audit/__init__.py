"""Check that each call does what its fragment says."""
