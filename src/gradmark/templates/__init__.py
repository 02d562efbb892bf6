"""Files that gradmark copies into projects. Nothing imports them."""
