"""Where each block is: placement, leases, eviction and write-behind. This layer knows no tokens."""
