"""Measures a model: held-out loss, benchmarks and samples."""
