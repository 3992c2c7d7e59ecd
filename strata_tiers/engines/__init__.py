"""Adapters for engines. Each imports its engine, so none is imported until it is asked for."""
