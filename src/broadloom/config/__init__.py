"""The YAML schema, and where the files that a config names are found. No torch."""

from broadloom.config.loading import ConfigSource, dump_config, load_config, open_config
from broadloom.config.schema import Config

__all__ = ["Config", "ConfigSource", "dump_config", "load_config", "open_config"]
