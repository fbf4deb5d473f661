name: strata
