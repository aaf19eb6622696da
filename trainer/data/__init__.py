"""From datasets to micro-batches on the device."""
