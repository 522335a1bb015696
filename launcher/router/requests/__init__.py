"""A request from its body to a `PreparedCall`, whichever protocol brought it."""
