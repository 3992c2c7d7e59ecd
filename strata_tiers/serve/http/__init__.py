"""The proxy as an HTTP server: keys, limits, routes and relaying. It knows nothing of slots."""
