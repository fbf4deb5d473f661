"""A stand-in for Qwen3.8-Flash-Next, for benchmarks. docs/synthetic.md explains how it works."""
