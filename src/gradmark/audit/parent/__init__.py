"""The command's side of an audit. It imports no torch."""
