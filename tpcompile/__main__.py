import sys

from tpcompile_cli import main

if __name__ == "__main__":
    sys.exit(main())
