"""The config file: read, validated, and compared with the one that a checkpoint holds."""
