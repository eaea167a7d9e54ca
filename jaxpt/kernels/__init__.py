"""Attention and matrix products for each kind of chip."""
