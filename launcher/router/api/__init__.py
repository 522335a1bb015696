"""One module per protocol, each a translation onto `router.request`."""
