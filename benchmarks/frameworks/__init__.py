"""Each framework's own resume beside traind's: `python -m benchmarks.frameworks`."""
