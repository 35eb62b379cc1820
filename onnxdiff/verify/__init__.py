"""Decide. Everything that the user could observe becomes claims, and the claims become the verdict."""
