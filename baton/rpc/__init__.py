"""Calls to the replicas of a Ray Serve deployment, and their routing. It knows no kind of stage."""
