"""What `baton run` does: answers a file of requests with a server of its own, and writes the results to a folder."""
