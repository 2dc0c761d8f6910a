"""One copy of a model's weights on a device, for all the replicas that run there."""
