"""What a checkpoint holds and what it should hold, read from headers alone. No torch here."""
