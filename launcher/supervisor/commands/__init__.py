"""What operators ask for: to drain, resume or restart a replica, or to reload.

The `CommandBook` keeps the commands here and not in the router, so that they and their outcomes outlive a router.
For one about a replica, the `Fleet` gathers the facts, policy.py gives the next step, and the `Fleet` carries it out.
"""
