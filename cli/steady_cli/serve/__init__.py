"""`steady serve`: the three services on one host, under a supervisor."""
