"""The OpenAPI description of the HTTP routes. Only `routes.py` is imported before a client asks for it.

    protocols/     for each protocol, its operations and the types of its answers
    operation.py   what those are written with
    records.py     the types of answers that are protobuf messages
    schemas.py     types as JSON schemas
    document.py    the whole document

A request's schema comes from the body that validates it. An answer is spelt without its type, for speed, so
tests/system/operating/test_openapi.py checks real answers against the document.
"""
