"""The mixers that keep a recurrent state in place of keys and values."""
