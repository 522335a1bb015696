"""`launcher generate` and `launcher chat`, and their two ways to a model: HTTP and gRPC."""
