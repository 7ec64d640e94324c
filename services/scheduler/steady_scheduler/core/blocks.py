"""One worker's KV blocks, and the prefix cache that lives in the free ones."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable


def extend_keys(keys: list[bytes], salt: bytes, tokens: "array[int]", block_size: int) -> None:
    """Add a key for each further full block: a digest of the salt and all tokens up to its end.

    The digest is cryptographic, so nobody can craft a prompt that hits another's blocks.
    """
    parent = keys[-1] if keys else hashlib.sha256(salt).digest()
    for end in range((len(keys) + 1) * block_size, len(tokens) + 1, block_size):
        parent = hashlib.sha256(parent + tokens[end - block_size : end].tobytes()).digest()
        keys.append(parent)


class BlockPool:
    """Counts each block's holders. A free block keeps its content until it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._untouched = 0  # blocks from here on were never used, so their memory is not resident
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and free, oldest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def allocate(self, count: int) -> list[int]:
        """The caller has checked that so many are free."""
        blocks = [self._take_free() for _ in range(count)]
        self._holders.update(dict.fromkeys(blocks, 1))
        return blocks

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest run of leading keys."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def count_free(self, blocks: Iterable[int]) -> int:
        return sum(block not in self._holders for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Become one more holder of cached blocks."""
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, blocks: list[int]) -> None:
        # Last first: a prefix is worth more than its tail, which is useless without it.
        for block in reversed(blocks):
            if self._holders[block] > 1:
                self._holders[block] -= 1
                continue
            del self._holders[block]
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Put a held block, full and checked, in the cache."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def distrust(self, blocks: Iterable[int]) -> None:
        """Take held blocks out of the cache."""
        for block in blocks:
            if (key := self._key_of.pop(block, None)) is not None:
                del self._block_of[key]

    def _take_free(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self._untouched < self.size:
            self._untouched += 1
            return self._untouched - 1
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block
