"""Steps the jobs of many callers together."""
