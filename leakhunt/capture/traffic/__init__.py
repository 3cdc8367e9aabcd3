"""Private. Reads requests from files, and sends them to a server."""
