"""The GPU checks and benchmarks. `python -m bench.gpu` runs all of them."""
