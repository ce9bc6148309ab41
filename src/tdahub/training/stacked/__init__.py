"""Training several models of one architecture as one."""
