"""How the files that ship in the package were made."""
