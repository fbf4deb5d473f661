# @package _global_
# Four streams beside llama.cpp with four slots, on the CPU, judged on their total. It needs engine.bin.
# `arms=[strata] workload.concurrency=1,4` sets them against strata's own single stream.
defaults:
  - cpu_decode
  - override /workload: crowd
  - _self_

workload:
  concurrency: 4
  limit: 8
  max_tokens: 129
