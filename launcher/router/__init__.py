"""The process that clients talk to. It owns the truth about every request; shards hold only caches.

Each of these imports only from those after it:

    main              the process: it starts the servers and follows the supervisor's orders
    api/              the HTTP and gRPC servers, and a folder for each protocol
    service           what every protocol calls to have a request answered
    generations       which generation a new request gets
    preparer          whether a request is prepared here or in a helper
    helpers/          the processes that do whatever a client can make costly
    replicas/         the links to replicas, and which replica runs a job
    metrics, tracing  what the router tells operators, with counters, request_log and supervisor_metrics
    answers/          a live call, and its one stream of events
    requests/         a request, from its body to a prepared call

The helper's own `main` is the exception: it imports the protocols' bodies, so that its forks have them.
"""
