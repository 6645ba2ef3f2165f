"""The numpy compute core."""
