"""The JSON schemas of tools: what of one can be enforced, and what it says about a value written as bare text."""
