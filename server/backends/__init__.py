"""One run of a model: on this server's engine, or on another server."""
