"""Where the costly part of taking a request in is done, so that the router does only cheap work.

The supervisor keeps one helper process running, which has the tokenizers loaded. For each connection of the router's it
forks a copy, which does one task after another under limits on time and memory. Closing the connection ends the fork.

    pool.py      in the router: the lanes, and their connections
    main.py      the helper process
    fork.py      one fork of it
    messages.py  what travels between them
"""
