import sys

from megasweep.cli import main

sys.exit(main())
