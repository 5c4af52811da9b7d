"""A run as stages in a workdir, and what is made of one."""
