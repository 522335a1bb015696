"""What the vision tower of a model is made of."""
