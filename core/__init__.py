"""What the daemon and the trainer share: config, storage formats and messages. No torch."""
