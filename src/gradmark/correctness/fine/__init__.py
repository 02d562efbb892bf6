"""Judgements that rounding cannot hide: small factors, small values and narrow accumulators."""
