_target_: strata.policies.speculation.Plain
window: auto
min_p: 0
path: null
optional: false
