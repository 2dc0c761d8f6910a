"""How the demonstration model `shapes` is made: `python -m recipes.shapes`."""
