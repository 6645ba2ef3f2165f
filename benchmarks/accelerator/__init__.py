"""One queue for an accelerator, measured on a simulated device."""
