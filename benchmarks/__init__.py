"""Side-by-side benchmarks. `python -m benchmarks --help` lists them."""
