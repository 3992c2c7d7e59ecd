"""What `serve` says of itself: the status page, the metrics and the log of requests."""
