"""What the commands share, and the parts of them that only a command needs."""
