"""What runs under which config, and how a reload goes from one to the next.

Each reading of the config is a `ConfigVersion`. Once preflight has passed it, each model in it gets a `Generation`
with the same number. A model's generations follow one another in its `Rollout`, and the `Workload` holds the rollouts
by model, beside the workers.
"""
