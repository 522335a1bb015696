"""Child processes: starting them under a keeper, hearing from them, and reaping them."""
