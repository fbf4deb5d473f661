_target_: strata.policies.speculation.Lookup
window: auto
min_p: 0
path: null
optional: false
