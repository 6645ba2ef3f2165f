"""What HTTP and gRPC share: the token, the limits, the models, and a request in shared memory."""
