"""What a config may switch on around the loop, one concern a module."""
