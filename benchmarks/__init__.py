"""Speed and memory targets, as ratios within one run. docs/benchmarks.md has the figures."""
