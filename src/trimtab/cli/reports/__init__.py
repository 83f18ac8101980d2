"""What the reports of a sweep, an audit and a probe share. Each is one HTML file, which runs and loads nothing."""
