# @package _global_
# The same, in the memory in which half of the experts fit.
defaults:
  - cpu_streams
  - _self_

premise: file_tier
memory:
  ram: 50%
  cap: auto
prefill:
  chunk: 128  # buffers that decode has no use for would raise the cap
