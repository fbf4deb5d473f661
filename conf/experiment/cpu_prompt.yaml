# @package _global_
# The same for prompts of 512 tokens.
defaults:
  - cpu_decode
  - override /workload: briefs
  - _self_

workload:
  prompt_tokens: 512
  max_tokens: 1
  warmup_tokens: 1
