"""The tier-stress suite: `strata-tiers stress`."""
