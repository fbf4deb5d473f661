defaults:
  - lru_schema

_target_: strata.policies.lru.Lru
every: 4
swaps: 96
decay: 0.7
pool: 10%
