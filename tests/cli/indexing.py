"""Random cases of NumPy's basic indexing, and their spelling on the command line."""


def random_item(rng, extent):
    if extent and rng.random() < 0.25:
        return rng.randrange(-extent, extent)
    start, stop = (
        None if rng.random() < 0.6 else rng.randint(-extent - 2, extent + 2) for _ in range(2)
    )
    return slice(start, stop, rng.choice([None, None, 1, 2, 3, -1, -2]))


def random_index(rng, shape):
    items = [random_item(rng, extent) for extent in shape]
    first, last = sorted(rng.randint(0, len(shape)) for _ in range(2))
    if rng.random() < 0.5:
        items[first:last] = [...]
    else:
        del items[last:]
    while not items or rng.random() < 0.3:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


def spell_item(item):
    if isinstance(item, slice):
        bounds = [item.start, item.stop] + [item.step] * (item.step is not None)
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    return "..." if item is ... else str(item)


def spell(index):
    return ",".join(map(spell_item, index))
