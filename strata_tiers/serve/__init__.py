"""`strata-tiers serve`: a proxy that saves and restores the slots of llama-server or Strata."""
