"""A generation is one config with its plan and replicas. A reload goes from one to the next."""
