"""An optional part: Tinker's training API, in this process and over HTTP."""
