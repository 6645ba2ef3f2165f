"""A camera's latency beside other apps that do ordinary, disturbing things."""
