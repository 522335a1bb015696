"""The routes with which operators look into the server and command it."""
