"""Run `python -m benchmarks --help`. Only ratios within one run mean anything."""
