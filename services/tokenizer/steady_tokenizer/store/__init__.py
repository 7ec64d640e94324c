"""Request records, in this process or in Redis."""
