"""The optimizer: update rules, groups of weights and the learning-rate schedule."""
