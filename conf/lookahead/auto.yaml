_target_: strata.policies.lookahead.Auto
device: auto
switch: ${STRATA_LOOKAHEAD}
stats: ${STRATA_LOOKAHEAD_STATS}
