"""One file for each cause, with one function: `recognise(context) -> Explanation | None`."""
