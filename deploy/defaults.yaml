# Without any, Baton serves its three small default models.
models: []
