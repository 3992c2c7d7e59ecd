"""Requests to an object store. Nothing here knows what the objects mean."""
