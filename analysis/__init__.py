"""From logs to tables and the report."""
