"""Run recorded calls by their fragments or natively, and audit the one against the other."""
