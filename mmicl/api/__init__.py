"""Each step of the flow as a typed function. The command, recipes and the server call these."""
