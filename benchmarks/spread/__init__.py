"""One request on every core: what it gains, and what it costs the other requests."""
