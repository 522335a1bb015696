"""For each protocol, its operations and the types of its answers. `document.py` lists them."""
