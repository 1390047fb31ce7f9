"""What every part uses: progress and messages, settings as flags, Arrow files, and the process's state."""
