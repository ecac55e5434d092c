"""The cache of processed media items, and the keys of those items.

`MediaCacheStats` must stay an attribute of this package, because released pickles name it here.
"""

from promptwire.preprocess._media.cache.keys import Scope, has_content, serialise
from promptwire.preprocess._media.cache.lru import ByteCache, MediaCacheStats

__all__ = ["ByteCache", "MediaCacheStats", "Scope", "has_content", "serialise"]
