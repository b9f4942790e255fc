"""The stored data set: `manifest.json`, webdataset tars of episodes and media, and indexes."""
