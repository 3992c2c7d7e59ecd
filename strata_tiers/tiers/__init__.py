"""The three arenas, the catalog, and the copiers between them. This layer holds no policy."""
