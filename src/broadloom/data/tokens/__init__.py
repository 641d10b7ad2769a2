"""A source's tokens, as shards: tokenised into the cache, or read where they lie."""
