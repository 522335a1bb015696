"""The files of a checkpoint and the tensors in them, read from their headers. No torch here."""
