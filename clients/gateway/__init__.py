"""The gateway, which serves the daemon's models over HTTP and gRPC.

``core`` does what both transports share, on an asyncio client. ``processes`` runs a copy of it for
each priority, so that no request waits while a lower one is parsed.
"""
