"""Datasets, streams and the padded tensors that detectors consume."""
