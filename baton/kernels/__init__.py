"""Products, attention and quantisation for each device, and the sharing of a CPU's cores. It knows no model."""
