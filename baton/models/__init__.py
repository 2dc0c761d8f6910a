"""What is computed: shared layers, and one folder per family."""
