"""Test-time adaptation: what to update, how and when."""
