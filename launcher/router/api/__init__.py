"""The HTTP and gRPC servers, and a folder for each protocol. A protocol only translates to and from `service`.

To add a protocol on HTTP, give it a folder like `tgi/` and list it in `registry.py`, and its bodies in
`helpers/main.py`. Describe its routes in `openapi/protocols/`.

    bodies.py   its request bodies, and how each becomes a `Request`; this may run in a helper
    answers.py  its `Speller`s, which spell out an answer's events, whole and streamed
    errors.py   how it serialises a `RequestError`
    routes.py   its paths, and its `PROTOCOL`

The server then guards its routes with the API key, and answers refusals on them in the protocol's own form.
"""
