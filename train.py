"""One training stage: `deepspeed train.py --config CONFIG [key=value ...]`."""

from mmicl.training.__main__ import main

if __name__ == "__main__":
    main()
