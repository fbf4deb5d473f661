# Types and the remaining defaults are in strata/runner/schema.py; docs/configuration.md explains every key.
defaults:
  - schema
  - pack: granite
  - tier: adaptive
  - workload: languages
  - _self_

STRATA_RAM_ADAPT: ${oc.env:STRATA_RAM_ADAPT,0}
