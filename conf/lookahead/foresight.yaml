_target_: strata.policies.lookahead.Foresight
device: auto
switch: ${STRATA_LOOKAHEAD}
stats: ${STRATA_LOOKAHEAD_STATS}
slots: 2
budget: 32
depth: 4
