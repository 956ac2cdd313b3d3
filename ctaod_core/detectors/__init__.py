"""Detectors behind one interface, their shared parts, and their checkpoints."""
