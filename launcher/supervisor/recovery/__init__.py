"""What to do after a failure: restart, give up, change a setting or retire a GPU."""
