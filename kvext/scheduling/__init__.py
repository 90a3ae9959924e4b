"""Steps the requests of many callers together."""
