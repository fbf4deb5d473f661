_target_: strata.policies.placement.Static
