"""One training stage: `deepspeed train.py --config CONFIG [key=value ...]`."""

from mmicl.api.rank import main

if __name__ == "__main__":
    main()
