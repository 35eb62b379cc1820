"""Give a claim that differs a cause, a place and a fix. Nothing here can add, drop or change a claim."""
