"""`trimtab batch`: a file of requests in, a file of replies out, and a report on a sweep."""
