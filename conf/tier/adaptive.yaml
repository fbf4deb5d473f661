defaults:
  - adaptive_schema

_target_: strata.policies.placement.Adaptive
every: 4
swaps: 96
decay: 0.7
ram_moves: ${STRATA_RAM_ADAPT}
