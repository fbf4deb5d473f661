_target_: strata.policies.speculation.Mtp
window: auto
min_p: 0
path: null
optional: false
