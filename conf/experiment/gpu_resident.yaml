# @package _global_
# Decode beside llama.cpp, with everything in VRAM.
defaults:
  - gpu_decode
  - _self_

memory:
  vram: 100%
  ram: 0
workload:
  max_tokens: 129

arms:
  - {name: llamacpp, overrides: [engine=llamacpp]}
  - {name: strata, overrides: []}
  - {name: strata-mtp, overrides: [speculation=mtp]}
