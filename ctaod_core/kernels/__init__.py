"""Triton kernels. Importing one needs Triton, so callers import them on use."""
