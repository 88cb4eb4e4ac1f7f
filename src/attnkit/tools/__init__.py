"""The command line, and the benchmarks and error measurements behind it."""
