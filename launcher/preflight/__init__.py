"""Everything that is decided before a model loads. It runs in a child, since any of it can hang."""
