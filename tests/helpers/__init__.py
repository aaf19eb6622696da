"""What several test files share, beside `harness.py`: servers, stand-ins and references."""
