"""One loop on the DeepSpeed engine. The two stages are two configs."""
