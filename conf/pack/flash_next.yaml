# @package _global_
# Qwen3.8-Flash-Next. Its files are tens of gigabytes, so pack.path has no default.

# It thinks before it answers, and only a quarter of its layers have a KV cache.
kv:
  max_context: 16384
