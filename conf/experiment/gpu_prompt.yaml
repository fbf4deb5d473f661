# @package _global_
# The same for prompts of 4,096 tokens, each engine with its best batch size.
defaults:
  - gpu_decode
  - _self_

prefill:
  chunk: 4096
workload:
  prompt_tokens: 4096
  max_tokens: 1
  warmup_tokens: 1

arms:
  - {name: llamacpp, overrides: [engine=llamacpp]}
  - {name: strata, overrides: []}
