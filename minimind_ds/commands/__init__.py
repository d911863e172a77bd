"""One file per subcommand: parse, call, print. Heavy imports wait until a command runs."""
