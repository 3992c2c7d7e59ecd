"""Arrays with awkward strides."""

import numpy as np


def strided(rng):
    shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 3))] + [rng.choice([1, 7, 80, 300])]
    array = (
        np.random.default_rng(rng.randrange(99))
        .integers(0, 99, [2 * extent for extent in shape])
        .astype(rng.choice("bhq"))
    )
    view = array[tuple(slice(None, None, rng.choice([1, 1, 2, -1])) for _ in shape)][tuple(map(slice, shape))]
    return view.transpose(rng.sample(range(len(shape)), len(shape))) if rng.random() < 0.5 else view
