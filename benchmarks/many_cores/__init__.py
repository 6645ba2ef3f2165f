"""A simulation of large machines, on the real dispatcher and with costs measured on this one."""
