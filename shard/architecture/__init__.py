"""What a model is made of: its layers, their tensors, and each rank's share of them. No torch here."""
