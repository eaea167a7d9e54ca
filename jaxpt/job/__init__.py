"""Builds a run from the whole config: plans it, then describes or starts it."""
