"""The `mmicl` command, and the recipes that chain its subcommands."""
