"""How a training step fits a machine."""
