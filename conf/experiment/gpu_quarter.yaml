# @package _global_
# Decode of any model beside llama.cpp, with a quarter of its experts in VRAM. It needs engine.bin and pack.path.
defaults:
  - override /speculation: none
  - _self_

device: cuda
threads: 6
premise: resident
memory:
  vram: 25%
  ram: 100%
sampling:  # Random weights would repeat one token, whose experts any cache holds.
  temperature: 100
  top_k: 40
workload:
  max_tokens: 65
  warmup_tokens: 16
  ignore_eos: true

arms:
  - {name: llamacpp, overrides: [engine=llamacpp]}
  - {name: strata, overrides: []}
  - {name: strata-no-lookahead, overrides: [lookahead=none]}
