"""The command line. It parses and prints; each command imports its job only when it runs."""
