"""The Open Inference Protocol over gRPC. Only this package may import grpcio."""
