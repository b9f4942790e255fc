# No sources of its own: give each on the command line, as `sources.NAME.kind=… sources.NAME.path=…`.
mix: weight
