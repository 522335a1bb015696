"""Weight formats: how a matrix is stored, where it may be cut, and what it takes in memory. No torch here.

A new format is a `WeightFormat` in this folder, which `choice.py` picks, and a case in `shard/models/converters.py`.
"""
