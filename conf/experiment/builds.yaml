# @package _global_
# One stream's decode in two installations of strata, each with its defaults: engine.bin=old/.venv/bin,.venv/bin.
defaults:
  - override /engine: server
  - _self_

engine:
  command: "'${engine.bin}/strata-serve' {model} port={port}"
workload:
  max_tokens: 129
  warmup_tokens: 16
  ignore_eos: true
