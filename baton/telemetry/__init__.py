"""What follows a request from process to process: its id in the logs, and its trace."""
