"""The process that clients talk to. It owns the truth about every request; shards hold only caches.

Each of these imports only from those after it:

    main              the process: it starts the servers and follows the supervisor's orders
    api/              the HTTP and gRPC servers, and a folder for each protocol
    service           what every protocol calls to have a request answered
    generations       which generation a new request gets
    replicas/         the links to replicas, and which replica runs a job
    metrics, tracing  what the router tells operators, with supervisor_metrics
    requests/         a request, from its validation to its last token
"""
