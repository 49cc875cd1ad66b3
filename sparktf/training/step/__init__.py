"""Child process: turning the step of one process into that of each replica."""
