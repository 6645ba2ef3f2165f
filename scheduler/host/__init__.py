"""The machine around the daemon: its cores, the log and systemd. It imports ``io`` at most."""
