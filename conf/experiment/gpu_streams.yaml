# @package _global_
# gpu_decode with four streams, beside llama.cpp with four slots, judged on their total. It needs engine.bin.
# `workload.concurrency=4,8 compare.within=workload.concurrency` adds eight.
defaults:
  - gpu_decode
  - override /workload: crowd
  - _self_

workload:
  concurrency: 4
  limit: 8
  max_tokens: 129

arms:
  - {name: llamacpp, overrides: [engine=llamacpp]}
  - {name: strata, overrides: []}
