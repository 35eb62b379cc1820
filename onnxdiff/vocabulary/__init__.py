"""What the frameworks call things. These tables guide pairing and improve messages; no verdict rests on them."""
