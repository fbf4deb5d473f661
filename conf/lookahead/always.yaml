_target_: strata.policies.lookahead.Always
device: auto
switch: ${STRATA_LOOKAHEAD}
stats: ${STRATA_LOOKAHEAD_STATS}
