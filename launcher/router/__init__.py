"""The process that clients talk to. It owns the truth about every request; shards hold only caches."""
