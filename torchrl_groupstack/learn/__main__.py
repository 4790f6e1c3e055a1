import sys

from torchrl_groupstack.learn.command import main

if __name__ == "__main__":
    sys.exit(main())
