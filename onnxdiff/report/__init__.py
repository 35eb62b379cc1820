"""The views of a report: terminal, JSON, JUnit, Markdown and HTML."""
