"""The programs that run on the device."""
