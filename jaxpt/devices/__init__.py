"""The chips, how they are arranged, and the processes that drive them."""
