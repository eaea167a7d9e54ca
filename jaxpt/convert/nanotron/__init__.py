"""Converts nanotron's configs."""
