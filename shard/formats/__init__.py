"""Weight formats: how a matrix is stored, where it is best cut, and what it takes in memory. No torch here.

Each module of a checkpoint has its own format. A format is a `WeightFormat` in this folder, and has a converter in
`shard/models/converters/`.
"""
