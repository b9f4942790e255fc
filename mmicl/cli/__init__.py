"""The `mmicl` command. Each subcommand reads its words, makes a Python call, and prints."""
