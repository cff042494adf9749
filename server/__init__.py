"""The worker: gRPC services, the executor and devices."""
