# @package _global_
# Decode beside llama.cpp, with a few experts in VRAM and the rest in RAM. It needs engine.bin.
defaults:
  - override /pack: synthetic
  - _self_

pack:
  size: full
  mix: UD-IQ4_XS
device: cuda
threads: 6
premise: resident
memory:
  vram: 3886MiB
  ram: 100%
prefill:
  chunk: 512
workload:
  max_tokens: 65
  warmup_tokens: 16
  ignore_eos: true

arms:
  - {name: llamacpp, overrides: [engine=llamacpp]}
  - {name: strata, overrides: [tier=static, memory.vram_cache=100%, lookahead=preload]}
  - {name: strata-avx2, overrides: [tier=static, memory.vram_cache=100%, lookahead=preload, simd=avx2]}
  - {name: strata-mtp, overrides: [tier=static, memory.vram_cache=100%, lookahead=preload, speculation=mtp]}
