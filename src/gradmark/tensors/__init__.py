"""An op's arguments and results, and calling it on copies of them."""
