# Types and the remaining defaults are in strata/runner/config/schema.py; docs/configuration.md explains every key.
defaults:
  - schema
  - engine: strata
  - pack: granite
  - tier: adaptive
  - lookahead: auto
  - speculation: none
  - workload: languages
  - _self_

STRATA_RAM_ADAPT: ${oc.env:STRATA_RAM_ADAPT,0}
STRATA_ROUTE_TAIL_SKIP: ${oc.env:STRATA_ROUTE_TAIL_SKIP,0}
STRATA_LOOKAHEAD: ${oc.env:STRATA_LOOKAHEAD,null}
STRATA_LOOKAHEAD_STATS: ${oc.env:STRATA_LOOKAHEAD_STATS,0}
STRATA_PIN_GUARD: ${oc.env:STRATA_PIN_GUARD,1}
