"""How a workflow tells its front end how far it has come."""

from collections.abc import Callable
from contextlib import AbstractContextManager

Progress = Callable[[object, float], None]  # told what is being worked on, and how much is done
ProgressBar = Callable[[int], AbstractContextManager[Progress]]  # from how much there is to do
ShareDone = Callable[[float], None]  # told what share of one group is done, from 0 to 1
