"""Who does what and when, and the messages that follow from it."""
