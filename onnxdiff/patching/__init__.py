"""Turn typed edits into changes of the port's source text. Nothing here runs a model or writes a file."""
