"""The gateway's HTTP/1.1 server.

It is the gateway's own, because it moves open connections between processes, and reads bodies
straight into shared memory. llhttp parses the heads.
"""
