"""The processes that run ops, and the messages that they exchange."""
