"""A seeded shuffle that needs no memory and no state: any position can be looked up on its own."""

import hashlib

_ROUNDS = 6


def shuffled(index: int, size: int, key: str) -> int:
    """Where a permutation of `range(size)`, chosen by `key`, sends `index`.

    A Feistel network permutes the next power of four; a result beyond `size` goes through it again. Checkpoints rely on
    this order, so it must never change.
    """
    bits = max(1, ((size - 1).bit_length() + 1) // 2)
    low = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & low
        for turn in range(_ROUNDS):
            digest = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) & low)
        index = left << bits | right
        if index < size:
            return index
