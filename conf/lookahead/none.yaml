_target_: strata.policies.lookahead.Never
device: auto
switch: ${STRATA_LOOKAHEAD}
stats: ${STRATA_LOOKAHEAD_STATS}
