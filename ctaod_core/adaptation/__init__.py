"""Test-time adaptation: what to update, how and when."""

DEFAULT_METHOD = "equalise"
