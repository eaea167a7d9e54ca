"""Attention for each kind of chip. Queries are [B, T, H, K]; keys and values, [B, T, G, K].

A kernel is one file with three functions:

- `obstacle(kernel)`: what it needs and does not have, or None;
- `attend(q, k, v, mask, kernel)`: the attention of one device's rows and heads;
- `workspace(kernel, rows, heads)`: the bytes that its backward pass borrows on that device.
"""
