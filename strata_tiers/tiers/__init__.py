"""The three arenas and the catalog. This layer holds no policy."""
