"""The operations of a layer: one class for each kind of part that `shard/architecture/layers/` describes."""
