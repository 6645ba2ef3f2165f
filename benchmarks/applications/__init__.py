"""What sessions, pipelines, generators and reloads cost. Each module is a command of its own."""
