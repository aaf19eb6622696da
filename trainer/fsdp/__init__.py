"""FSDP2: each rank has some rows of every weight, and of its optimizer state."""
