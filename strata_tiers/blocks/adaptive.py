from .policy import Lru


class Adaptive(Lru):
    pass
