"""A request's way through the server, and the conversations that requests belong to."""
