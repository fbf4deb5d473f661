# @package _global_
# Searches the lossless settings, and writes the fastest as a config file. Whatever the command line sets stays fixed.
tune:
  minutes: 8
workload:
  replay: auto
