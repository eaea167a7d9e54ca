"""Measures a model: held-out loss and samples."""
