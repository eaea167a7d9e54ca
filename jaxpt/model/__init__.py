"""The transformer. A suffix such as `_BTD` names an array's axes, as listed in devices/mesh.py."""
