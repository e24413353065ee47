"""Typed settings. The flags, the TOML file and the Python API all come from one dataclass."""
