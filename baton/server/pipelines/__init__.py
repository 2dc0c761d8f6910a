"""The way of each task through the stages, as async code over their typed clients. There is no HTTP here."""
