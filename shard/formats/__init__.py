"""Weight formats: how a matrix is stored, where it may be cut, and what it takes in memory. No torch here.

A new format is a `WeightFormat` in this folder, which `choice.py` picks, and a case in `shard/models/converters.py`.
Two things assume floats today. `shard/checkpoint/` accepts only the element types in `stored.ITEM_SIZES`, and the
output head has the same format as the layers' matrices.
"""
