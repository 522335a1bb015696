"""`launcher.pipeline`: a private server that lives and ends with the calling program."""
