"""Tables and reports, drawn from stored results alone."""
