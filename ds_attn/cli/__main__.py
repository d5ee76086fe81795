import sys

from ds_attn.cli import main

if __name__ == "__main__":
    sys.exit(main())
