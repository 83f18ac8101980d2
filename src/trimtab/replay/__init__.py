"""`trimtab replay`: making recorded requests again, and saying what differs."""
