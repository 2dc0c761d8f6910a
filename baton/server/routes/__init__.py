"""HTTP in and out: a file for each group of routes. Routes call pipelines."""
