"""The gRPC server, and the Inference service of inference.proto."""
