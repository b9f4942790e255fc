"""The stored data set: `manifest.json`, webdataset tars of episodes and media, and indexes."""

from mmicl.shards.reader import Dataset

__all__ = ["Dataset"]
