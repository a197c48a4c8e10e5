import sys

from llmprof_magic.cli import main

if __name__ == "__main__":
    sys.exit(main())
