_target_: strata.policies.optimal.Optimal
