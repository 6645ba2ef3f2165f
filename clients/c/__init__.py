"""The client for C and C++, which is the header trilane.h. ``trilane c-header`` finds it here."""
