"""HTTP only: routes, schemas, media, streams and errors."""
