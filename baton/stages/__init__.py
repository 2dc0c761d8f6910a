"""The kinds of stage: their table in `kinds.py`, and a folder for each stage with its replica and its client."""
