"""One file a command: flags in, library calls, printing."""
