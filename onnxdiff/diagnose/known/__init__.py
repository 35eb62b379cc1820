"""The table of known differences between Paddle and torch, and how a finding is recognised as one of them."""
