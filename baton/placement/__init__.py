"""Plans which device each replica gets, and how much of its memory. It starts nothing, and needs no Ray."""
