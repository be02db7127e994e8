"""What the loop trains: each task owns its loss, its parameter groups and what follows a step."""
