"""The HTTP server, whose plain connections outlive it.

The supervisor holds every connection open, and a journal in its memory has each request's bytes and tokens. The kernel
knows how many bytes have been read from a connection and written to it. So the next router feeds the request in again,
replays the answer, and sends only what comes after those bytes.

    server.py      takes connections from the supervisor, and keeps their number and their timeouts
    connection.py  one connection, between its transport in wire.py and uvicorn's protocol in parser.py
    takeover.py    where the last router left a connection
    recorder.py    what a connection writes to the journal, and when
    journal.py     the journal's file
    tcp.py         the kernel's counts
    app.py         the routes, behind the keys and the guard on commands
"""
