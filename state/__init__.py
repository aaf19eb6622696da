"""Training state on its way into memory, on to storage, and back."""
