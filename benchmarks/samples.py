"""The lengths of the samples in a packed row."""

import random

_TOKENS, _SHORTEST, _LONGEST = 4096, 100, 2000


def packed_lengths(tokens: int, seed: int = 0) -> list[int]:
    """Returns lengths of 100 to 2000 that fill a row of 4096, scaled to a row of `tokens`."""
    chance, lengths = random.Random(seed), list[int]()
    while (left := _TOKENS - sum(lengths)) > _LONGEST:
        lengths.append(chance.randint(_SHORTEST, min(_LONGEST, left - _SHORTEST)))
    scaled = [max(each * tokens // _TOKENS, 1) for each in lengths]
    return [*scaled, tokens - sum(scaled)]
