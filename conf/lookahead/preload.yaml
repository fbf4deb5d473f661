_target_: strata.policies.lookahead.Preload
device: auto
switch: ${STRATA_LOOKAHEAD}
stats: ${STRATA_LOOKAHEAD_STATS}
experts: 1
