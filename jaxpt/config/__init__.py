"""The config: its schemas, and loading from YAML."""
