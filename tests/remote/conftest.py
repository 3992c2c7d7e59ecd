from ..support.machines import machine, short_pages  # noqa: F401 - fixtures.
