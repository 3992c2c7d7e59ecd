"""Every error that the library raises on purpose."""


class StrataError(Exception):
    """The base of all errors below."""


class ConfigError(StrataError, ValueError):
    """A setting, a config file or a cache directory cannot be used."""


class UsageError(StrataError, ValueError):
    """A call had wrong arguments or came at the wrong time. Nothing stored was changed."""


class StorageError(StrataError, OSError):
    """The disk could not keep or return something."""
