"""An exported file as it is really run: in a default session, and with its roundings."""
