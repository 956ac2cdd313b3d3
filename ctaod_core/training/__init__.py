"""Training a source model."""
