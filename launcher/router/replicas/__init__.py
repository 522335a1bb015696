"""The router's side of the replicas: a link to each, and which one gets a request."""
