"""What the commands do: plan the models, check them, and bring them up."""
