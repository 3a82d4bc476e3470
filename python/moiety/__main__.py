import sys

from moiety.cli import main

sys.exit(main())
