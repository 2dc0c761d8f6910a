# Without any, Baton serves its four small default models.
models: []
