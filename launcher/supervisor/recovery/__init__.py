"""What to do after a failure: judge it, then restart, give up, change a setting or retire a GPU."""
