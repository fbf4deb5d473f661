_target_: strata.policies.follow.Follow
adapt_async: false
