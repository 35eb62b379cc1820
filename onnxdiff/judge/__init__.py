"""Turn regions and audits into findings and notes."""
