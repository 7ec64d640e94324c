"""Which scheduler gets a request: the one likely to hold its prefix, unless it is much busier."""

import hashlib
from array import array
from collections.abc import Sequence

from steady_tokenizer.schedulers.link import Link

_PREFIX_TOKENS = 64
_BUSIER_BY_FACTOR = 1.25
_BUSIER_BY_SEQUENCES = 2


def choose(links: Sequence[Link], salt: bytes, prompt_ids: Sequence[int]) -> Link:
    """Rendezvous hashing with bounded load: replicas agree, and few prefixes move on a change."""
    if len(links) == 1:
        return links[0]
    prefix = salt + array("I", prompt_ids[:_PREFIX_TOKENS]).tobytes()
    bound = max(0, min(link.load for link in links)) * _BUSIER_BY_FACTOR + _BUSIER_BY_SEQUENCES
    return max(
        (link for link in links if link.load <= bound),
        key=lambda link: hashlib.blake2s(link.status.id.encode() + prefix).digest(),
    )
