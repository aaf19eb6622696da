"""The long-running process that supervises the ranks and owns the run's records. No torch."""
