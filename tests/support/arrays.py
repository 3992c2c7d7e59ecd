"""Arrays with awkward strides."""

import numpy as np


def strided(rng):
    """A view of one to four dimensions, which may skip elements, run backwards and be transposed."""
    shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 3))]
    shape.append(rng.choice([1, 7, 80, 300]))
    generator = np.random.default_rng(rng.randrange(99))
    doubled = [2 * extent for extent in shape]  # Room for a step of two.
    array = generator.integers(0, 99, doubled).astype(rng.choice("bhq"))
    steps = tuple(slice(None, None, rng.choice([1, 1, 2, -1])) for _ in shape)
    extents = tuple(slice(extent) for extent in shape)
    view = array[steps][extents]
    if rng.random() < 0.5:
        return view.transpose(rng.sample(range(len(shape)), len(shape)))
    return view
