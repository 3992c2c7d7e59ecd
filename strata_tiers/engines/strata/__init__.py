"""The Strata engine, as `serve` sees it."""
