_target_: strata.policies.placement.Static
adapt_async: false
