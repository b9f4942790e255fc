"""Several training jobs under one start of the DeepSpeed launcher, which is slow to start."""

import json
import sys

from mmicl.training.job import prepare_job
from mmicl.training.loop import train
from mmicl.training.ranks.world import World

if __name__ == "__main__":
    world = World.join()
    for config, *settings in json.loads(sys.argv[-1]):
        train(prepare_job(config, settings), world)
