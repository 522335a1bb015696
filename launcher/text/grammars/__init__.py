"""The grammar that holds a model to its syntax of calls, to the tools' schemas, and to a format."""
